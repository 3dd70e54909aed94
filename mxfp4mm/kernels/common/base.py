"""The one door to `submission.py`, for the layers and their kernels."""

import torch

from ... import submission
from ...submission import (
    CODE_TYPES,
    DIMENSION_LIMIT,
    INTERPRETED,
    SCALE_TYPES,
    Multiply,
    Plan,
    Shape,
    aligned,
    axis_index,
    cdiv,
    code_offset,
    compile_time,
    decode,
    dequantize,
    encode,
    gl,
    gluon_jit,
    is_power_of_two,
    multiply_in_torch,
    narrow,
    padded_scale_shape,
    power_of_two,
    quantize,
    reduce_kernel,
    require_config,
    require_tensor,
    row_major_layout,
    scale_byte,
    scale_offset,
    shuffle_codes,
    shuffle_scales,
    sum_slices,
    unshuffle_codes,
    unshuffle_scales,
    validate,
)

__all__ = [
    "CODE_TYPES",
    "DIMENSION_LIMIT",
    "INTERPRETED",
    "SCALE_TYPES",
    "Multiply",
    "Plan",
    "Shape",
    "aligned",
    "architecture_of",
    "axis_index",
    "cdiv",
    "code_offset",
    "compile_time",
    "decode",
    "dequantize",
    "encode",
    "gfx950_plan",
    "gl",
    "gluon_jit",
    "hopper_fault",
    "is_power_of_two",
    "launcher_of",
    "multiply_in_torch",
    "narrow",
    "padded_scale_shape",
    "power_of_two",
    "quantize",
    "reduce_kernel",
    "require_config",
    "require_tensor",
    "row_major_layout",
    "scale_byte",
    "scale_offset",
    "shuffle_codes",
    "shuffle_scales",
    "sum_slices",
    "unshuffle_codes",
    "unshuffle_scales",
    "validate",
]

launcher_of = submission.compile_launcher


def architecture_of(device: torch.device) -> str:
    return "interpreter" if INTERPRETED else submission.architecture_of(device)


def hopper_fault() -> str:
    """Why this Triton cannot build Hopper's kernels, or ""."""
    return submission.hopper_fault()


def gfx950_plan(device: torch.device, shape: Shape, bias_type: torch.dtype | None) -> tuple[Plan, bool]:
    """The submission's plan for 4 bits, without its race, and whether it is the one to keep."""
    return submission.gfx950_plan(device, shape, False, bias_type)
