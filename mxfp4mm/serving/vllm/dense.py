"""The 16-bit linear layers of a model whose 4-bit layers we took. Their weights stay as vLLM holds them."""

import functools
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.router import gate_linear
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from ...kernels.hopper import MOST_DENSE_ROWS
from ..dense import dense_linear, gains, problem_of
from ..trials import dense_trials
from .linear import added_bias
from .report import Ledger, Warmer, name_of


class Mxfp4mmDenseMethod(UnquantizedLinearMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if getattr(layer, "use_skinny_gemm", False):  # vLLM has tuned a kernel for this very shape.
            return super().apply(layer, x, bias)
        return dense_linear(x, layer.weight, bias)


def _take(ledger: Ledger, layer: Any, ours: Mxfp4mmDenseMethod, warm: Warmer) -> None:
    """Only now is it known that the model has not given the layer a kernel of its own."""
    is_plain = type(layer.quant_method) is UnquantizedLinearMethod and getattr(layer, "out_dtype", None) is None
    if is_plain and gains(layer.weight):
        layer.quant_method = ours
        ledger.report.taken["with their 16-bit weights, at small batches"][name_of(layer)] += 1
        warm(
            name_of(layer),
            layer.weight.device,
            dense_trials,
            problem_of(MOST_DENSE_ROWS, layer.weight, added_bias(layer)),
        )


def offer_dense(ledger: Ledger, layer: Any) -> None:
    if get_current_vllm_config().kernel_config.linear_backend == "auto":
        ledger.when_whole.append(functools.partial(_take, ledger, layer, Mxfp4mmDenseMethod(), Warmer()))


class GateLinear(gate_linear.GateLinear):
    """A router's multiply is often built without the quantisation config, which then never sees it."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        config = get_current_vllm_config().quant_config
        if self.quant_config is None and hasattr(config, "vllms_method"):
            offer_dense(Ledger.of(config, self), self)
