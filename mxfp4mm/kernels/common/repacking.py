"""Layouts in which a group's bits are moved, so that they decode faster. Only servers hold them; nothing stores them.

*Repacked* codes serve 16 bits: eight become bf16 in twelve instructions, not fifteen, and A needs no reordering.
Word c of a group holds its pairs c, 4 + c, 8 + c and 12 + c, as lane c of an MMA wants them. The first of a pair lies
in the low half, and the second sixteen bits on. A code `seem` placed as `s000000e em000000` reads as its value times
2^-126. Pair 0 lies so already, and pair 1 after a shift by three. Once the word is *turned* left by six, so does
pair 2, and a multiply gathers the bits that are left.

*Spread* codes serve 8 bits: eight become e4m3 in seven instructions, not nine. Only their signs have moved. Byte j
of a word has that of code j in its top bit, where e4m3 wants it, and that of code 4 + j four bits lower.
"""

from collections.abc import Callable
from typing import Literal

import torch
import triton.language as tl
from torch import Tensor

Layout = Literal["nibbles", "repacked", "spread"]

TINY_BITS = tl.constexpr(0x81C081C0 - (1 << 32))
SHIFT, TURN = tl.constexpr(3), tl.constexpr(6)
LAST_PAIR_BITS, GATHER = tl.constexpr(0x001B001B), tl.constexpr(0x4108)  # No two of the products' bits meet.

_TINY, _SCATTERED = (6, 7, 8, 15), (3, 4, 0, 1)  # the places of m, e, e and s
_PAIRS = ((_TINY, 0), (_TINY, SHIFT.value), (_TINY, TURN.value), (_SCATTERED, TURN.value))
_SIGNS = (7, 15, 23, 31, 3, 11, 19, 27)
_PLACES = {
    "repacked": [(place + half - shift) % 32 for code, shift in _PAIRS for half in (0, 16) for place in code],
    "spread": [place for code, sign in enumerate(_SIGNS) for place in (4 * code, 4 * code + 1, 4 * code + 2, sign)],
}
_PIECE = 1 << 22  # words at a time, since temporaries are many times as large


def served_layout(activation_bits: int, dtype: torch.dtype, *, of_experts: bool = False) -> Layout:
    """The other decoders, and AMD's tensor cores, want nibbles."""
    if dtype != torch.bfloat16 or torch.version.hip:
        return "nibbles"
    return "repacked" if activation_bits == 16 else "spread" if activation_bits == 8 and of_experts else "nibbles"


def _transposed(codes: Tensor) -> Tensor:
    """Each group's bytes, as four rows of four."""
    return codes.view(-1, 4, 4).mT.flatten()


def _mover(places: list[int], device: torch.device) -> Callable[[Tensor], Tensor]:
    """It sends bit i of each word to `places[i]`, by a table for each byte."""
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    tables = (bits << torch.tensor(places).view(4, 1, 8)).sum(2).to(device, torch.int32)

    def moved(codes: Tensor) -> Tensor:
        words = torch.zeros((len(codes) // 4,), dtype=torch.int32, device=device)
        for table, byte in zip(tables, codes.view(-1, 4).unbind(1), strict=True):
            words |= table[byte.int()]
        return words.view(torch.uint8)

    return moved


def _in_pieces(codes: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    changed = codes.new_empty(codes.shape)
    for new, old in zip(changed.view(-1).split(4 * _PIECE), codes.flatten().split(4 * _PIECE), strict=True):
        new.copy_(change(old))
    return changed


def repack(codes: Tensor, layout: Layout) -> Tensor:
    if layout == "nibbles":
        return codes
    move = _mover(_PLACES[layout], codes.device)
    return _in_pieces(codes, move if layout == "spread" else lambda piece: move(_transposed(piece)))


def restore(codes: Tensor, layout: Layout) -> Tensor:
    """The inverse of `repack`."""
    if layout == "nibbles":
        return codes
    move = _mover([_PLACES[layout].index(place) for place in range(32)], codes.device)
    return _in_pieces(codes, move if layout == "spread" else lambda piece: _transposed(move(piece)))
