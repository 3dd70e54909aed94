"""What vLLM says to a folder from `save_pretrained`, whose layers are stored as our kernels read them."""

from typing import Any, NoReturn

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

_NAME = "mxfp4mm"


def _refuse(*_: Any) -> NoReturn:
    raise ValueError(
        "this folder is from save_pretrained, which only mxfp4mm reads. For vLLM, write it again with "
        "mxfp4mm.save(mxfp4mm.from_pretrained(folder), new_folder)"
    )


class _OwnFormat(QuantizationConfig):
    from_config = get_name = get_quant_method = get_supported_act_dtypes = staticmethod(_refuse)
    get_min_capability = get_config_filenames = staticmethod(_refuse)


def register_own_format() -> None:
    register_quantization_config(_NAME)(_OwnFormat)
