"""The ledger of the model that vLLM is building."""

import itertools
from typing import Any

from torch import nn
from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from ..ledger import Finisher, Ledger
from .plugin import SWITCH, announce, new_report

_models_before = itertools.count()


class _Finisher(Finisher, QuantizeMethodBase):
    supports_pre_processed_weights = True


def ledger_of(config: Any, layer: nn.Module) -> Ledger:
    if "mxfp4mm_ledger" not in vars(config):
        settings = get_current_vllm_config()
        parallel = settings.parallel_config
        report = new_report(parallel.local_world_size * max(parallel.data_parallel_size_local, 1))
        if next(_models_before) and settings.speculative_config:
            report.why_idle = ""  # A draft model need not have 4-bit layers.
        Ledger(report, _Finisher(), config)
    layer.mxfp4mm_ledger = config.mxfp4mm_ledger
    return config.mxfp4mm_ledger


def warn_of_other_models(ours: type) -> None:
    """A model whose config is not one of `ours` never calls us. So torch says when the first is being built."""

    has_looked = False  # Removing the hook would break torch's loop over the hooks, if vLLM has one after it.

    def look(*_: Any) -> None:
        nonlocal has_looked
        if not has_looked and (settings := get_current_vllm_config_or_none()) and settings.model_config:
            has_looked = True
            announce()
            if not isinstance(settings.quant_config, ours):
                kind = settings.model_config.quantization or "not quantised"
                new_report().took_nothing(f"the checkpoint is {kind}; unset {SWITCH}")

    nn.modules.module.register_module_module_registration_hook(look)
