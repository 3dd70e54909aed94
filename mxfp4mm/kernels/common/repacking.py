"""Codes with each group's bits moved: eight become bf16 in twelve instructions, not fifteen, and A needs no reordering.

Only servers hold such *repacked* codes; nothing stores them. Word c of a group holds its pairs c, 4 + c, 8 + c and
12 + c, as lane c of an MMA wants them. The first of a pair lies in the low half, and the second sixteen bits on.
A code `seem` placed as `s000000e em000000` reads as its value times 2^-126. Pair 0 lies so already, and pair 1 after a
shift by three. Once the word is *turned* left by six, so does pair 2, and a multiply gathers the bits that are left.
"""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

TINY_BITS = tl.constexpr(0x81C081C0 - (1 << 32))
SHIFT, TURN = tl.constexpr(3), tl.constexpr(6)
LAST_PAIR_BITS, GATHER = tl.constexpr(0x001B001B), tl.constexpr(0x4108)  # No two of the products' bits meet.

_TINY, _SCATTERED = (6, 7, 8, 15), (3, 4, 0, 1)  # the places of m, e, e and s
_PAIRS = ((_TINY, 0), (_TINY, SHIFT.value), (_TINY, TURN.value), (_SCATTERED, TURN.value))
_PLACES = [(place + half - shift) % 32 for code, shift in _PAIRS for half in (0, 16) for place in code]
_PIECE = 1 << 22  # words at a time, since temporaries are many times as large


def can_repack(activation_bits: int, dtype: torch.dtype) -> bool:
    """The other decoders, and AMD's tensor cores, want nibbles."""
    return (activation_bits, dtype) == (16, torch.bfloat16) and not torch.version.hip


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


def _in_pieces(codes: Tensor, first: Callable[[Tensor], Tensor], then: Callable[[Tensor], Tensor]) -> Tensor:
    changed = codes.new_empty(codes.shape)
    for new, old in zip(changed.view(-1).split(4 * _PIECE), codes.flatten().split(4 * _PIECE), strict=True):
        new.copy_(then(first(old)))
    return changed


def repack(codes: Tensor) -> Tensor:
    return _in_pieces(codes, _transposed, _mover(_PLACES, codes.device))


def restore(codes: Tensor) -> Tensor:
    """The inverse of `repack`."""
    return _in_pieces(codes, _mover([_PLACES.index(place) for place in range(32)], codes.device), _transposed)
