"""B's codes as bf16 values, and the order along K in which they come.

Hopper has no FP4 tensor cores, but bf16 holds every MXFP4 value. The kernels compute C
transposed, with B decoded in registers. Four lanes share a row of B; lane c holds W words.
Nibble 4 h + 2 u + p of its word w is decoded to place (u, w, p, c, h) along K, most
significant first. Order is free inside a sum, so A is put in that order too.
"""

import triton.language as tl

from ...submission import gl, gluon_jit
from .ptx import pair_fma, pair_mul, scale_pair, unpair


@gluon_jit
def in_decoder_order(pairs: tl.tensor) -> tl.tensor:
    """A's `pairs` [P, R, 16 W] as bf16 values [P, 2, R, 16 W]."""
    P: tl.constexpr = pairs.shape[0]
    R: tl.constexpr = pairs.shape[1]
    W: tl.constexpr = pairs.shape[2] // 16
    return unpair(pairs).reshape(P, R, 4, W, 2, 2, 2).permute(0, 5, 1, 3, 6, 2, 4).reshape(P, 2, R, 16 * W)


@gluon_jit
def weight_factor(byte: tl.tensor, SMALL: tl.constexpr) -> tl.tensor:
    """What `decode_words` multiplies by. SMALL promises bytes below 128."""
    if SMALL:
        factor = (byte + 126) * 0x00800080
    else:
        factor = scale_pair(byte)
        factor = pair_fma(factor, 0, factor)  # Byte 255 means NaN, and Inf times 0 is that.
    return factor


@gluon_jit
def decode_words(words: tl.tensor, factor: tl.tensor, U: tl.constexpr, SMALL: tl.constexpr) -> tl.tensor:
    """Bytes U and U + 2 of each word as bf16, along two new axes (h, p).

    A code `seem` placed as `s000000e em000000` reads as its value times 2^-126. Both nibbles of
    a byte are placed at once, the low one four bits short. A SMALL scale has room for the 2^126.
    """
    signs = words if U else words << 8
    magnitudes = words >> 6 if U else words << 2
    select: tl.constexpr = "lop3.b32 $0, $1, $2, 0x88008800, 0xE4;"
    both = gl.inline_asm_elementwise(select, "=r,r,r", [signs, magnitudes], gl.int32, True, 1)
    PLACE: tl.constexpr = 0x81C081C0 - (1 << 32)
    low, high = (both << 4) & PLACE, both & PLACE
    if not SMALL:
        low, high = pair_mul(low, 0x7E807E80), pair_mul(high, 0x7E807E80)
    return gl.join(unpair(pair_mul(low, factor)), unpair(pair_mul(high, factor)))
