"""B's codes looked up in a table of eight bytes, which for e4m3 holds their scale too.

Four lanes share a row of B. Nibble 4 h + j of lane c's word w goes to place (w, h, c, j) along K, most significant
first. Order is free inside a sum, so A is put in that order too.
"""

import triton.language as tl

from ...common.base import gl, gluon_jit
from .ptx import pair_mul, permute_bytes, ptx, twice

SIGNS = tl.constexpr(0x80808080 - (1 << 32))
# e4m3's normal numbers hold the FP4 values across twelve scales. At shift r, a code reads as its value times 2^(r - 5).
E4M3_SHIFTS = tl.constexpr(12)
E4M3_UNIT_SHIFT = tl.constexpr(5)
# The shift of e4m3 that the largest scale of a row's first chunk gets. Outliers are likelier to lie below it.
FIRST_SHIFT = tl.constexpr(7)
_ROW_MAXIMUM = tl.constexpr("""{
    .reg .b32 other;
    shfl.sync.bfly.b32 other, $1, 1, 31, -1;
    max.s32 $0, $1, other;
    shfl.sync.bfly.b32 other, $0, 2, 31, -1;
    max.s32 $0, $0, other;
}""")


@gluon_jit
def row_maximum(value: tl.tensor) -> tl.tensor:
    """The largest `value` of the four lanes that share a row of B."""
    return ptx(_ROW_MAXIMUM, (value,))


@gluon_jit
def e4m3_table(shift: tl.tensor) -> tl.tuple:
    return 0x14100800 + shift * 0x08080800, 0x24201C18 + shift * 0x08080808


@gluon_jit
def look_up_magnitudes(words: tl.tensor, table: tl.tuple) -> tl.tuple:
    """The two words of the `table`'s bytes that each word's codes pick."""
    picks = words & 0x77777777
    # A multiply by one spares the ALU a shift. Magnitudes alone never read as fp16's NaN.
    upper_picks = pair_mul(twice(picks, True), 0x3C003C00, gl.float16)
    return permute_bytes(table[0], table[1], picks), permute_bytes(table[0], table[1], upper_picks)


@gluon_jit
def look_up(words: tl.tensor, table: tl.tuple, LAYOUT: tl.constexpr) -> tl.tuple:
    """Each word's values, as the two words h."""
    magnitudes, signs = look_up_magnitudes(words, table), (words, words << 4)
    if LAYOUT != "spread":
        signs = permute_bytes(signs[1], words, 0x5140), permute_bytes(signs[1], words, 0x7362)
    return magnitudes[0] | signs[0] & SIGNS, magnitudes[1] | signs[1] & SIGNS
