"""Fast MXFP4 and NVFP4 linear layers and experts. The names below are the public interface."""

from . import _checkout  # noqa: F401
from .experts import Experts
from .formats import (
    Weight,
    dequantize,
    pack,
    quantize,
    shuffle_codes,
    shuffle_scales,
    unshuffle_codes,
    unshuffle_scales,
)
from .kernels.moe.gate import Gate
from .linear import Linear
from .models.checkpoints import from_pretrained, save
from .models.conversion import convert, widen
from .ops import matmul
from .routing import route

__version__ = "0.3.0"

__all__ = [
    "Experts",
    "Gate",
    "Linear",
    "Weight",
    "convert",
    "dequantize",
    "from_pretrained",
    "matmul",
    "pack",
    "quantize",
    "route",
    "save",
    "shuffle_codes",
    "shuffle_scales",
    "unshuffle_codes",
    "unshuffle_scales",
    "widen",
]
