"""B's codes as 16-bit values, and the order along K in which they come.

Hopper has no FP4 tensor cores, but bf16 holds every code times its scale. The kernels compute C
transposed, with B decoded in registers. Four lanes share a row of B; lane c holds W words.
Nibble 4 h + 2 u + p of its word w is decoded to place (u, w, p, c, h) along K, most significant first. Order is free
inside a sum, so A is put in that order too. Only `decode_in_order` keeps the order of K, and repacked codes if lane c
holds word c of a group. A word of spread codes keeps its own order.
"""

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit
from ...common.repacking import GATHER, LAST_PAIR_BITS, SHIFT, TINY_BITS, TURN
from .lookup import SIGNS, look_up_magnitudes
from .ptx import pair_fma, pair_mul, permute_bytes, scale_pair, twice, unpair

NVFP4_GAIN = tl.constexpr(7)  # Its values always come too small by this power of two, and exact in either type.
SPREAD_GAIN = tl.constexpr(2)  # A tiny value is so much smaller still, since its magnitude must fit a low byte.


@compile_time
def wide_type(bits: int, fp16: bool) -> object:
    """The type of the 16-bit arithmetic. A rounded A fits bf16, whose range keeps the weights exact."""
    return gl.float16 if fp16 and bits == 16 else gl.bfloat16


@compile_time
def small_gain(dtype: object, weight_format: str = "mxfp4") -> int:
    """The SMALL decoder's values are too small by this power of two. bf16 has five bits to spare at its low end."""
    return NVFP4_GAIN.value if weight_format == "nvfp4" else 0 if dtype == gl.float16 else 5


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
def _tiny_bf16(signs: tl.tensor, magnitudes: tl.tensor) -> tl.tuple:
    """A code `seem` placed as `s000000e em000000` reads as its value times 2^-126.

    Both nibbles of a byte are placed at once, the low one four bits short: each half of `signs` has the byte
    from bit 8, and of `magnitudes` from bit 2.
    """
    both = _select_bits(signs, magnitudes, 0x88008800 - (1 << 32))
    return (both << 4) & TINY_BITS, both & TINY_BITS


@gluon_jit
def _turned(words: tl.tensor, bits: tl.tensor) -> tl.tensor:
    return gl.inline_asm_elementwise("shf.l.wrap.b32 $0, $1, $1, $2;", "=r,r,r", [words, bits], gl.int32, True, 1)


@gluon_jit
def _in_a_register(value: tl.tensor) -> tl.tensor:
    """ptxas would load a constant anew for each use. It does not know that this bit is set in every lane."""
    return value * (gl.inline_asm_elementwise("mov.b32 $0, %lanemask_le;", "=r", [], gl.int32, True, 1) & 1)


@gluon_jit
def _tiny_pairs(words: tl.tensor, U: tl.constexpr, dtype: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
    """The two pairs p of each word's half U. In fp16, `s000eem0 00000000` reads as a value times 2^-14."""
    if LAYOUT == "spread":
        magnitudes = look_up_magnitudes(words, (_in_a_register(0x30201000), 0xC0806040 - (1 << 32)))[U]
        signs = (words << 4 if U else words) & SIGNS
        pairs = permute_bytes(magnitudes, signs, 0x5140), permute_bytes(magnitudes, signs, 0x7362)
    elif LAYOUT == "repacked" and U == 0:
        pairs = words & TINY_BITS, (words << SHIFT) & TINY_BITS
    elif LAYOUT == "repacked":
        turned = _turned(words, TURN)
        pairs = turned & TINY_BITS, (turned & LAST_PAIR_BITS) * GATHER & TINY_BITS
    elif dtype == gl.float16:
        PLACE: tl.constexpr = 0x8E008E00 - (1 << 32)
        low, high = _select_bits(words << 4, words << 1, SIGNS), _select_bits(words, words >> 3, SIGNS)
        pairs = (low if U else low << 8) & PLACE, (high if U else high << 8) & PLACE
    else:
        pairs = _tiny_bf16(words if U else words << 8, words >> 6 if U else words << 2)
    return pairs


LARGEST_PLAIN_SCALE = tl.constexpr(128)


@gluon_jit
def plain_factor(byte: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The pair that brings tiny values to their true size. Up to LARGEST_PLAIN_SCALE, the type has room for it."""
    return gl.maximum(byte - 98, 0) * 0x04000400 if dtype == gl.float16 else (byte + 126) * 0x00800080


@gluon_jit
def plain_factors(first: tl.tensor, second: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """One pair, with the `plain_factor` of each of two bytes."""
    if dtype == gl.float16:
        factors = plain_factor(first, dtype) & 0xFFFF | plain_factor(second, dtype) & -65536
    else:
        factors = (second * 65536 + first) * 128 + 0x3F003F00
    return factors


@gluon_jit
def nvfp4_factors(scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """As `plain_factor`, for the e4m3 in bytes 0 and 2. At a type's foot, subnormals and zero read right too."""
    if dtype == gl.float16:
        factors = pair_mul((scales << 7) & 0x3F803F80, 0x78007800, dtype)  # 2^-8 times 2^15
    else:
        factors = pair_mul(pair_mul((scales << 4) & 0x07F007F0, 0x7B807B80, dtype), 0x7B007B00, dtype)  # 2^120, 2^119
    return factors


@gluon_jit
def times_any_scale(pair: tl.tensor, byte: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Only the last multiply rounds."""
    if dtype == gl.float16:
        first = gl.minimum(gl.maximum(byte - 127, -14), 15)
        second = gl.minimum(gl.maximum(byte - 127 - first, -14), 15)
        pair = pair_mul(pair, (first + 15) * 0x04000400, dtype)
        factor = gl.where(byte == 255, 0x7E007E00, (second + 15) * 0x04000400)
    else:
        factor = scale_pair(byte)
        factor = pair_fma(factor, 0, factor)  # Byte 255 means NaN, and Inf times 0 is that.
    return pair_mul(pair, factor, dtype)


@gluon_jit
def _scaled(
    tiny: tl.tuple, byte: tl.tensor, HALF: tl.constexpr, SMALL: tl.constexpr, dtype: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tuple:
    """In NVFP4, which is always SMALL, `byte` is a word whose byte 2 HALF counts."""
    if FORMAT == "nvfp4":
        factor = twice(nvfp4_factors(byte, dtype), HALF)
    else:
        factor = plain_factor(byte - small_gain(dtype) if SMALL else 127, dtype)
    low, high = pair_mul(tiny[0], factor, dtype), pair_mul(tiny[1], factor, dtype)
    if not SMALL:
        low, high = times_any_scale(low, byte, dtype), times_any_scale(high, byte, dtype)
    return low, high


@gluon_jit
def scaled_pairs(words: tl.tensor, factor: tl.tensor, U: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """Half U of each word, times a `plain_factor`, as the pairs p. `P` says `fp16` and `layout`."""
    dtype: tl.constexpr = wide_type(16, P.fp16)
    low, high = _tiny_pairs(words, U, dtype, P.layout)
    return pair_mul(low, factor, dtype), pair_mul(high, factor, dtype)


@gluon_jit
def wide_pairs(
    words: tl.tensor,
    byte: tl.tensor,
    U: tl.constexpr,
    HALF: tl.constexpr,
    SMALL: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """Half U of each word, times the scale `byte`, as the pairs p. `P` has a `Layer`'s mode.

    SMALL is cheaper, but needs scales up to `largest_small_scale`, and leaves out the `small_gain`.
    """
    dtype: tl.constexpr = wide_type(P.bits, P.fp16)
    return _scaled(_tiny_pairs(words, U, dtype, P.layout), byte, HALF, SMALL, dtype, P.format)


@gluon_jit
def decode_words(words: tl.tensor, byte: tl.tensor, U: tl.constexpr, SMALL: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """`wide_pairs` as values, along two new axes (h, p)."""
    dtype: tl.constexpr = wide_type(P.bits, P.fp16)
    low, high = wide_pairs(words, byte, U, 0, SMALL, P)
    return gl.join(unpair(low, dtype), unpair(high, dtype))


@gluon_jit
def pairs_in_decoder_order(pairs: tl.tuple) -> tl.tuple:
    """The four pairs of A that meet one word of B."""
    first, second = permute_bytes(pairs[0], pairs[2], 0x5410), permute_bytes(pairs[0], pairs[2], 0x7632)
    return first, second, permute_bytes(pairs[1], pairs[3], 0x5410), permute_bytes(pairs[1], pairs[3], 0x7632)


@gluon_jit
def decode_in_order(words: tl.tuple, c: tl.tensor, byte: tl.tensor, PLAIN: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """Pairs c, 4 + c, 8 + c and 12 + c of a group, times the scale `byte`. Repacked, they need only word c.

    Otherwise they take five instructions each. PLAIN needs scales up to LARGEST_PLAIN_SCALE.
    """
    dtype: tl.constexpr = wide_type(16, P.fp16)
    byte += small_gain(dtype) if PLAIN and P.format == "mxfp4" else 0
    pairs = ()  # type: tuple
    for first in gl.static_range(0, 4, 2):
        if P.repacked:
            pairs += wide_pairs(words[0], byte, first // 2, first // 2, PLAIN, P)
        else:
            twice = permute_bytes(words[first], words[first + 1], 0x4400 + c * 0x1111)
            tiny = _tiny_pairs(twice, 1, dtype, "nibbles") if dtype == gl.float16 else _tiny_bf16(twice, twice << 2)
            low, high = _scaled(tiny, byte, first // 2, PLAIN, dtype, P.format)
            pairs += (permute_bytes(low, high, 0x5410), permute_bytes(low, high, 0x7632))
    return pairs
