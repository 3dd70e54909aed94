"""vLLM's method for a rank's shard of a linear layer."""

from typing import Any

from torch import Tensor
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.utils import move_parameter, replace_parameter, retire_parameter

from ...schemes import Naming
from .. import nvfp4
from ..linear import PackedLinearMethod
from ..packing import pack_weights


def take_row_scales(layer: Any, stem: str, naming: Naming, widths: list[int]) -> tuple[Tensor, ...]:
    """NVFP4's, whose parameters no kernel reads afterwards."""
    if not naming.tensor_scale:
        return ()
    scales = nvfp4.row_scales(layer, getattr(layer, "layer_name", None) or layer.prefix, stem, naming, widths)
    for name in (naming.tensor_scale, naming.input_scale):
        retire_parameter(layer, stem + name)
    return (scales,)


@register_weight_loader_v2_supported_method
class Mxfp4mmLinearMethod(PackedLinearMethod, LinearMethodBase):
    parameters = parameter

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.naming.codes != "weight":  # LoRA and MLA look for that name.
            move_parameter(layer, self.naming.codes, "weight")
        row_scales = take_row_scales(layer, "", self.naming, self.widths)
        codes, scales = pack_weights(self.layout, layer.weight.data, layer.weight_scale.data, *row_scales)
        replace_parameter(layer, "weight", codes)
        replace_parameter(layer, "weight_scale", scales)
        self.warm_up(layer)

    def codes(self, layer: Any) -> Tensor:
        return layer.weight
