"""The 16-bit linear layers of a model whose 4-bit layers we took. Their weights stay as vLLM holds them."""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.router import gate_linear
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from ..dense import dense_linear, take_dense
from ..ledger import Ledger
from ..report import short_name
from .norms import offer_norms
from .report import ledger_of


class Mxfp4mmDenseMethod(UnquantizedLinearMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if getattr(layer, "use_skinny_gemm", False):  # vLLM has tuned a kernel for this very shape.
            return super().apply(layer, x, bias)
        return dense_linear(x, layer.weight, bias)


def offer_dense(ledger: Ledger, layer: Any) -> None:
    if get_current_vllm_config().kernel_config.linear_backend != "auto":
        return
    ours = Mxfp4mmDenseMethod()

    def take() -> None:
        """Only now is it known that the model has not given the layer a kernel of its own."""
        if type(layer.quant_method) is UnquantizedLinearMethod and getattr(layer, "out_dtype", None) is None:
            take_dense(ledger.report, short_name(layer.prefix), layer, ours)

    ledger.when_whole.append(take)
    offer_norms(ledger, layer, ours)


class GateLinear(gate_linear.GateLinear):
    """A router's multiply is often built without the quantisation config, which then never sees it."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        config = get_current_vllm_config().quant_config
        if self.quant_config is None and hasattr(config, "vllms_method"):
            offer_dense(ledger_of(config, self), self)
