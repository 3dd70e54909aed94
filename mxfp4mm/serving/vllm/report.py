"""When the log is written: vLLM has no call that tells a plug-in of a model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from ..warmup import Trials, warm_up
from .plugin import SWITCH, announce, new_report


def name_of(layer: Any) -> str:
    return "experts" if isinstance(layer, RoutedExperts) else layer.prefix.rpartition(".")[2]


class Warmer:
    """Made while the model is built, since vLLM's settings are not current on a reload."""

    def __init__(self) -> None:
        parallel = get_current_vllm_config().parallel_config
        self.local_ranks = parallel.local_world_size * max(parallel.data_parallel_size_local, 1)

    def __call__(self, name: str, device: torch.device, trials: Trials, longest: Any) -> None:
        new_report().warmed(name, warm_up(device, trials, longest, self.local_ranks))


class _Finisher(QuantizeMethodBase):
    supports_pre_processed_weights = True

    def process_weights_after_loading(self, ledger: "Ledger") -> None:
        ledger.finish()

    def create_weights(self, *_: Any, **__: Any) -> None:
        """There are none."""

    apply = create_weights


class Ledger(nn.Module):
    """A module without tensors, inside a model's first layer. Its method is told when the model is whole."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config, self.quant_method, self.report = config, _Finisher(), new_report()
        self.when_whole: list[Callable[[], None]] = []  # They run only if we took some layer.

    @classmethod
    def of(cls, config: Any, layer: nn.Module) -> "Ledger":
        """The quantisation `config` holds it until it is finished."""
        if "mxfp4mm_ledger" not in vars(config):
            config.mxfp4mm_ledger = layer.mxfp4mm_ledger = cls(config)
        return config.mxfp4mm_ledger

    def finish(self) -> None:
        del self.config.mxfp4mm_ledger, self.quant_method  # With a method, vLLM would list this among the layers.
        for step in self.when_whole if self.report.taken else ():
            step()
        self.when_whole.clear()
        self.report.write()


def warn_of_other_models(ours: type) -> None:
    """A model whose config is not one of `ours` never calls us. So torch says when the first is being built."""

    def look(*_: Any) -> None:
        settings = get_current_vllm_config_or_none()
        if settings and settings.model_config:
            hook.remove()
            announce()
            if not isinstance(settings.quant_config, ours):
                kind = settings.model_config.quantization or "not quantised"
                new_report().took_nothing(f"the checkpoint is {kind}; unset {SWITCH}")

    hook = nn.modules.module.register_module_module_registration_hook(look)
