"""B's codes as the tensor cores' values, and the order along K in which they come.

Hopper has no FP4 tensor cores, but bf16 holds every MXFP4 value. The kernels compute C
transposed, with B decoded in registers. Four lanes share a row of B; lane c holds W words.
In 16 bits, nibble 4 h + 2 u + p of its word w is decoded to place (u, w, p, c, h) along K, most
significant first. In 8 bits, nibble 4 h + j goes to place (w, h, c, j). Order is free inside a
sum, so A is put in that order too. Only `decode_in_order` keeps the order of K.
"""

import triton.language as tl

from ...base import compile_time, gl, gluon_jit
from .ptx import pair_fma, pair_mul, scale_pair, unpair


@compile_time
def wide_type(bits: int, fp16: bool) -> object:
    """The type of the 16-bit arithmetic. A rounded A fits bf16, whose range keeps the weights exact."""
    return gl.float16 if fp16 and bits == 16 else gl.bfloat16


@compile_time
def small_gain(dtype: object) -> int:
    """The SMALL decoder's values are too small by this power of two. bf16 has five bits to spare at its low end."""
    return 0 if dtype == gl.float16 else 5


@compile_time
def largest_small_scale(dtype: object) -> int:
    return 128 if dtype == gl.float16 else 133


@gluon_jit
def in_decoder_order(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A's `pairs` [P, R, 16 W] as values [P, 2, R, 16 W]."""
    P: tl.constexpr = pairs.shape[0]
    R: tl.constexpr = pairs.shape[1]
    W: tl.constexpr = pairs.shape[2] // 16
    return unpair(pairs, dtype).reshape(P, R, 4, W, 2, 2, 2).permute(0, 5, 1, 3, 6, 2, 4).reshape(P, 2, R, 16 * W)


@gluon_jit
def _select_bits(x: tl.tensor, y: tl.tensor, FROM_X: tl.constexpr) -> tl.tensor:
    return gl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xE4;", "=r,r,r,r", [x, y, FROM_X], gl.int32, True, 1)


@gluon_jit
def _to_bf16(signs: tl.tensor, magnitudes: tl.tensor, byte: tl.tensor, SMALL: tl.constexpr) -> tl.tuple:
    """A code `seem` placed as `s000000e em000000` reads as its value times 2^-126.

    Both nibbles of a byte are placed at once, the low one four bits short: each half of `signs` has the byte
    from bit 8, and of `magnitudes` from bit 2. A SMALL scale has room for the 2^126.
    """
    both = _select_bits(signs, magnitudes, 0x88008800 - (1 << 32))
    PLACE: tl.constexpr = 0x81C081C0 - (1 << 32)
    low, high = (both << 4) & PLACE, both & PLACE
    if SMALL:
        factor = (byte + (126 - small_gain(gl.bfloat16))) * 0x00800080
    else:
        low, high = pair_mul(low, 0x7E807E80, gl.bfloat16), pair_mul(high, 0x7E807E80, gl.bfloat16)
        factor = scale_pair(byte)
        factor = pair_fma(factor, 0, factor)  # Byte 255 means NaN, and Inf times 0 is that.
    return pair_mul(low, factor, gl.bfloat16), pair_mul(high, factor, gl.bfloat16)


@gluon_jit
def _to_fp16(words: tl.tensor, byte: tl.tensor, U: tl.constexpr, SMALL: tl.constexpr) -> tl.tuple:
    """A code placed as `s000eem0 00000000` reads as its value times 2^-14. Only the last multiply rounds."""
    SIGNS: tl.constexpr = 0x80808080 - (1 << 32)
    PLACE: tl.constexpr = 0x8E008E00 - (1 << 32)
    low, high = _select_bits(words << 4, words << 1, SIGNS), _select_bits(words, words >> 3, SIGNS)
    low, high = (low if U else low << 8) & PLACE, (high if U else high << 8) & PLACE
    if SMALL:
        factor = gl.maximum(byte - 98, 0) * 0x04000400
    else:
        first = gl.minimum(gl.maximum(byte - 127, -14), 15)
        second = gl.minimum(gl.maximum(byte - 127 - first, -14), 15)
        first = (first + 15) * 0x04000400
        low = pair_mul(pair_mul(low, 0x74007400, gl.float16), first, gl.float16)
        high = pair_mul(pair_mul(high, 0x74007400, gl.float16), first, gl.float16)
        factor = gl.where(byte == 255, 0x7E007E00, (second + 15) * 0x04000400)
    return pair_mul(low, factor, gl.float16), pair_mul(high, factor, gl.float16)


@gluon_jit
def decode_words(
    words: tl.tensor, byte: tl.tensor, U: tl.constexpr, SMALL: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Bytes U and U + 2 of each word, times the scale `byte`, along two new axes (h, p).

    SMALL is cheaper, but needs scales up to `largest_small_scale`, and leaves out the `small_gain`.
    """
    if dtype == gl.float16:
        low, high = _to_fp16(words, byte, U, SMALL)
    else:
        low, high = _to_bf16(words if U else words << 8, words >> 6 if U else words << 2, byte, SMALL)
    return gl.join(unpair(low, dtype), unpair(high, dtype))


LARGEST_PLAIN_SCALE = tl.constexpr(128)


@gluon_jit
def _permute_bytes(x: tl.tensor, y: tl.tensor, picks: tl.tensor) -> tl.tensor:
    return gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [x, y, picks], gl.int32, True, 1)


@gluon_jit
def decode_in_order(
    words: tl.tuple, c: tl.tensor, byte: tl.tensor, PLAIN: tl.constexpr, dtype: tl.constexpr
) -> tl.tuple:
    """Byte c of each of a group's four words, times the scale `byte`, as four pairs.

    That takes a third more instructions than `decode_words`. PLAIN needs scales up to LARGEST_PLAIN_SCALE.
    """
    byte += small_gain(dtype) if PLAIN else 0
    pairs = ()  # type: tuple
    for first in gl.static_range(0, 4, 2):
        twice = _permute_bytes(words[first], words[first + 1], 0x4400 + c * 0x1111)
        low, high = _to_fp16(twice, byte, 1, PLAIN) if dtype == gl.float16 else _to_bf16(twice, twice << 2, byte, PLAIN)
        pairs += (_permute_bytes(low, high, 0x5410), _permute_bytes(low, high, 0x7632))
    return pairs


# e4m3's normal numbers hold the FP4 values across twelve scales. At rung r, a code reads as its value times 2^(r - 5).
E4M3_RUNGS = tl.constexpr(12)
E4M3_UNIT_RUNG = tl.constexpr(5)
# The word $2 as eight bytes. Its magnitudes pick from the table $3, $4, and its signs are gathered beside them.
_LOOK_UP = tl.constexpr("""{
    .reg .b32 picks, moved, signs;
    and.b32 picks, $2, 0x77777777;
    shl.b32 moved, $2, 4;
    prmt.b32 $0, $3, $4, picks;
    prmt.b32 signs, moved, $2, 0x5140;
    lop3.b32 $0, $0, signs, 0x80808080, 0xF8;
    shr.u32 picks, picks, 16;
    prmt.b32 $1, $3, $4, picks;
    prmt.b32 signs, moved, $2, 0x7362;
    lop3.b32 $1, $1, signs, 0x80808080, 0xF8;
}""")


@gluon_jit
def decode_to_e4m3(words: tl.tensor, rung: tl.tensor) -> tl.tensor:
    """Each word's values, along three new axes: h, and the two bits of j."""
    table = [0x14100800 + rung * 0x08080800, 0x24201C18 + rung * 0x08080808]
    low, high = gl.inline_asm_elementwise(
        _LOOK_UP, "=&r,=&r,r,r,r", [words, table[0], table[1]], (gl.int32,) * 2, True, 1
    )
    quads = gl.join(low, high)
    values = gl.join(gl.join(quads, quads >> 16), gl.join(quads >> 8, quads >> 24))
    return values.to(gl.int8).to(gl.float8e4nv, bitcast=True)
