"""A's pairs as the 16-bit arithmetic wants them, inside a kernel."""

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit, scale_byte
from .decoder import in_decoder_order, wide_type
from .ptx import largest_of, pair_larger_magnitude, pair_mul, scale_pair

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
# As _ROUND_PAIR, but without the detour through units of the scale: the magic number is -64 times the value itself,
# or times $2 if that is larger. At a tie it is an even number of steps. It overflows for values from 2^122.
_ROUND_SMALL_PAIR = tl.constexpr("""{
    .reg .b32 larger, times;
    max.xorsign.abs.bf16x2 larger, $1, $2;
    mov.b32 times, 0xC280C280;
    fma.rn.bf16x2 $0, larger, times, $1;
    mov.b32 times, 0x42804280;
    fma.rn.bf16x2 $0, larger, times, $0;
}""")
SMALL_BINADE = tl.constexpr(122)  # The top byte of `least_binade` passes this for a group with a value from 2^122.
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
def _to_odd(pairs: tl.tensor) -> tl.tensor:
    return gl.inline_asm_elementwise(_ODD_PAIR, "=r,r", [pairs], gl.int32, True, 1)


@gluon_jit
def before_rounding(pairs: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """`pairs` in the type of the arithmetic."""
    return _to_odd(pairs) if P.fp16 and P.bits == 4 else pairs


@compile_time
def _least_binade_text(is_halved: bool) -> str:
    neighbours = "shfl.sync.bfly.b32 other, $1, 1, 31, -1; max.xorsign.abs.bf16x2 top, $1, other;"
    return f"""{{
        .reg .b32 top, other;
        {neighbours if is_halved else "mov.b32 top, $1;"}
        prmt.b32 other, top, 0, 0x1032;
        max.xorsign.abs.bf16x2 top, top, other;
        add.s32 top, top, 0x00200020;
        lop3.b32 top, top, 0x7F807F80, 0x00400040, 0xEA;
        mov.b32 other, 0x3E803E80;
        mul.rn.bf16x2 top, top, other;
        mov.b32 other, 0x00600060;
        max.bf16x2 $0, top, other;
    }}"""


@gluon_jit
def least_binade(largest: tl.tensor, IS_HALVED: tl.constexpr) -> tl.tensor:
    """1.5 times a group's scale, twice over, from the `largest` of a lane's pairs. Two lanes share a halved group."""
    return gl.inline_asm_elementwise(_least_binade_text(IS_HALVED), "=r,r", [largest], gl.int32, True, 1)


@gluon_jit
def round_small(pairs: tl.tensor, least: tl.tensor) -> tl.tensor:
    return gl.inline_asm_elementwise(_ROUND_SMALL_PAIR, "=r,r,r", [pairs, least], gl.int32, True, 1)


@gluon_jit
def _scale_of(largest: tl.tensor) -> tl.tensor:
    return scale_byte(gl.maximum(largest & 0x7FFF, (largest >> 16) & 0x7FFF))


@gluon_jit
def _round_any(pairs: tl.tensor, byte: tl.tensor) -> tl.tensor:
    """NaN and Inf stay, to spoil their row."""
    inverse = (254 - byte) * 0x00800080
    to_magic = ((0x42C0 - byte * 0x80) & 0xFFFF) * 0x00010001
    rounded = gl.inline_asm_elementwise(_ROUND_PAIR, "=r,r,r,r", [pairs, inverse, to_magic], gl.int32, True, 1)
    return pair_mul(rounded, scale_pair(byte), gl.bfloat16)


@gluon_jit
def round_group(loaded: tl.tuple, IS_FP16: tl.constexpr, SMALL: tl.constexpr) -> tl.tuple:
    """A lane's sixteen pairs, rounded to MXFP4 and in bf16, and whether they were too large for SMALL."""
    pairs, rounded = (), ()  # type: tuple, tuple
    for i in gl.static_range(16):
        pairs += (_to_odd(loaded[i]) if IS_FP16 else loaded[i],)
    largest = largest_of(pairs, gl.bfloat16, False)
    least, byte = least_binade(largest, False), _scale_of(largest)
    for i in gl.static_range(16):
        rounded += (round_small(pairs[i], least) if SMALL else _round_any(pairs[i], byte),)
    return rounded, least >> 24 > SMALL_BINADE


@gluon_jit
def activations(pairs: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """`pairs`, from `before_rounding`, at P.bits and `in_decoder_order`."""
    if P.bits == 4:
        groups = pairs.reshape(pairs.numel // 16, 16)
        byte = _scale_of(gl.reduce(groups, 1, pair_larger_magnitude))[:, None]
        values = in_decoder_order(_round_any(groups, byte).reshape(pairs.shape), gl.bfloat16)
    else:
        values = in_decoder_order(pairs, wide_type(P.bits, P.fp16))
    return values
