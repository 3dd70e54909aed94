"""The ledger of the model that SGLang is building."""

import functools
import importlib.metadata
import weakref
from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.base_config import QuantizeMethodBase
from sglang.srt.runtime_context import get_parallel, get_server_args, process_model_config
from torch import nn

from ... import __version__
from ...kernels.common.base import cdiv
from ..ledger import Finisher, Ledger
from .linear import offer_dense
from .plugin import SWITCH, logger, new_report


class _Finisher(Finisher, QuantizeMethodBase):
    pass


class Models:
    """Many layers are built without the quantisation config, so torch tells us of each."""

    mxfp4mm_ledger: Ledger

    def __init__(self, our_kinds: set[str]) -> None:
        self.our_kinds, self.is_first = our_kinds, True
        self.seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        nn.modules.module.register_module_module_registration_hook(self._look)

    def _look(self, _parent: nn.Module, name: str, layer: Any) -> None:
        if isinstance(layer, LinearBase) and layer not in self.seen:
            self.seen.add(layer)
            ledger = self.ledger(layer)
            ledger.when_whole.append(functools.partial(offer_dense, ledger.report, name, layer))

    def ledger(self, layer: nn.Module) -> Ledger:
        if not hasattr(self, "mxfp4mm_ledger"):
            report, model = new_report(cdiv(get_parallel().tp_size, get_server_args().nnodes)), process_model_config()
            if not self.is_first:
                report.why_idle = ""  # A draft model need not have 4-bit layers.
            else:
                logger.info("mxfp4mm %s is on, in SGLang %s", __version__, importlib.metadata.version("sglang"))
                if model.quantization not in self.our_kinds:
                    report.why_idle = f"the checkpoint is {model.quantization or 'not quantised'}; unset {SWITCH}"
                elif model.nvfp4_moe_meta:
                    report.why_idle = f"SGLang offers no plug-in the NVFP4 experts of an FP8 model; unset {SWITCH}"
            self.is_first = False
            Ledger(report, _Finisher(), self)
        layer.mxfp4mm_ledger = self.mxfp4mm_ledger
        return self.mxfp4mm_ledger
