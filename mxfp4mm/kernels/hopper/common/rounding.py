"""A's pairs as the 16-bit arithmetic wants them, inside a kernel."""

import triton.language as tl

from ...common.base import gl, gluon_jit, scale_byte
from .decoder import in_decoder_order, wide_type
from .ptx import pair_larger_magnitude, pair_mul, scale_pair

# Rounds the pair $1 to FP4, in units of its scale: $2 is the scale's inverse. A magic number of
# 96 times the value's binade (at least 1) has a last bit worth one FP4 step, so adding it
# rounds to even. $3 turns the value's exponent into that number.
_ROUND_PAIR = tl.constexpr("""{
    .reg .b32 magic, least;
    mov.b32 least, 0x42C042C0;
    and.b32 magic, $1, 0x7F807F80;
    add.s16x2 magic, magic, $3;
    max.s16x2 magic, magic, least;
    fma.rn.bf16x2 $0, $1, $2, magic;
    sub.rn.bf16x2 $0, $0, magic;
}""")
# The fp16 pair $1 as bf16, rounded to odd. That quantises exactly as the fp16 values would.
_ODD_PAIR = tl.constexpr("""{
    .reg .b16 low, high;
    .reg .b32 x, y, rest;
    mov.b32 {low, high}, $1;
    cvt.f32.f16 x, low;
    cvt.f32.f16 y, high;
    prmt.b32 rest, x, y, 0x5410;
    prmt.b32 $0, x, y, 0x7632;
    mov.b32 x, 0x00010001;
    min.u16x2 rest, rest, x;
    or.b32 $0, $0, rest;
}""")


@gluon_jit
def before_rounding(pairs: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """`pairs` in the type of the arithmetic."""
    if P.fp16 and P.bits == 4:
        pairs = gl.inline_asm_elementwise(_ODD_PAIR, "=r,r", [pairs], gl.int32, True, 1)
    return pairs


@gluon_jit
def activations(pairs: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """`pairs`, from `before_rounding`, at P.bits and `in_decoder_order`. NaN and Inf stay, to spoil their row."""
    if P.bits == 4:
        groups = pairs.reshape(pairs.numel // 16, 16)
        largest = gl.reduce(groups, 1, pair_larger_magnitude)
        byte = scale_byte(gl.maximum(largest & 0x7FFF, (largest >> 16) & 0x7FFF))[:, None]
        inverse = (254 - byte) * 0x00800080
        to_magic = ((0x42C0 - byte * 0x80) & 0xFFFF) * 0x00010001
        rounded = gl.inline_asm_elementwise(_ROUND_PAIR, "=r,r,r,r", [groups, inverse, to_magic], gl.int32, True, 1)
        values = in_decoder_order(pair_mul(rounded, scale_pair(byte), gl.bfloat16).reshape(pairs.shape), gl.bfloat16)
    else:
        values = in_decoder_order(pairs, wide_type(P.bits, P.fp16))
    return values
