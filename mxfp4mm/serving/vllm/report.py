"""The line of vLLM's log that says what we took, and what we left."""

import collections
from typing import Any

from torch import nn
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from ...kernels.dispatch import has_hopper_kernels
from .policy import architecture

logger = init_logger("vllm.plugins.mxfp4mm")  # vLLM shows only the loggers below its own.


class _Writer(QuantizeMethodBase):
    """vLLM tells only a module's method that the model is whole, and we may have taken no layer."""

    supports_pre_processed_weights = True

    def process_weights_after_loading(self, report: "Report") -> None:
        report.write()

    def create_weights(self, *_: Any, **__: Any) -> None:
        """There are none."""

    apply = create_weights


class Report(nn.Module):
    """A module without tensors, inside the first layer that it names."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config, self.quant_method = config, _Writer()
        self.verdicts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        gpu = architecture()
        self.is_portable = gpu != "cpu" and not has_hopper_kernels(gpu)

    @classmethod
    def note(cls, config: Any, layer: nn.Module, prefix: str, verdict: str) -> None:
        """`verdict` has {} in the place of the layers' names. `config` holds the report until it is written."""
        if "mxfp4mm_report" not in vars(config):
            config.mxfp4mm_report = layer.mxfp4mm_report = cls(config)
        name = "experts" if isinstance(layer, RoutedExperts) else prefix.rpartition(".")[2]
        config.mxfp4mm_report.verdicts[verdict][name] += 1

    def write(self) -> None:
        del self.config.mxfp4mm_report, self.quant_method  # With a method, vLLM would list this among the layers.
        clauses = [
            verdict.replace("{}", ", ".join(f"{name} ({count})" for name, count in names.items()), 1)
            for verdict, names in self.verdicts.items()
        ]
        if self.is_portable:
            clauses.append("on this GPU it has mostly portable kernels, which may be slower than vLLM's")
        logger.info("mxfp4mm %s", "; ".join(clauses))
