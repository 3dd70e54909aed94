"""SGLang's methods for a rank's shard of a linear layer."""

from typing import Any

from sglang.srt.layers import linear, parameter
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod, get_bf16_gemm_backend
from torch import Tensor

from ..dense import dense_linear, take_dense
from ..linear import PackedLinearMethod
from ..report import Report
from .weights import Held


class Mxfp4mmLinearMethod(PackedLinearMethod, LinearMethodBase):
    parameters = parameter

    def create_weights(self, layer: Any, *sizes: Any, **options: Any) -> None:
        """SGLang offers the loader that knows fused scales only to its own methods."""
        loader = getattr(layer, "weight_loader_v2", options["weight_loader"])
        super().create_weights(layer, *sizes, **options | {"weight_loader": loader})
        self.held = Held(layer, self.prefix, "", self.naming, self.widths, self.layout)
        # Models look for that name: GLM for its type, and Qwen3-Next to split it among the ranks as it does the scales.
        if self.naming.codes != "weight":
            vars(layer)["weight"] = self.codes(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.held.pack()
        self.warm_up(layer)


class Mxfp4mmDenseMethod(UnquantizedLinearMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return dense_linear(x, layer.weight, bias)


def offer_dense(report: Report, name: str, layer: Any) -> None:
    """Unless the user or the model has chosen a kernel for its 16-bit weights."""
    is_plain = type(layer).__module__ == linear.__name__ and type(layer.quant_method) is UnquantizedLinearMethod
    if is_plain and hasattr(layer, "weight") and get_bf16_gemm_backend().is_auto():
        take_dense(report, name, layer, Mxfp4mmDenseMethod())
