"""What a multiply works on: a row tile, its rows of A, and an expert's rows of B.

The sort's *table* starts with HEADER words: a counter of work for each multiply. ENTRY words follow for each row
tile: its `RowTile`, and its progress. Tiles without rows come last. The *order* holds the choices by expert, with
zeros up to a multiple of RUN after each expert's. So where tiles are that tall, their numbers say where choices lie.
"""

from typing import NamedTuple

import triton
import triton.language as tl

HEADER, ENTRY = tl.constexpr(2), tl.constexpr(5)
UP_COUNTER, DOWN_COUNTER = tl.constexpr(0), tl.constexpr(1)
RUN = tl.constexpr(16)
BLOCK = tl.constexpr(1024)  # words that a program of the sort holds at a time


class RowTile(NamedTuple):
    rows: tl.tensor  # none, if the routing needs fewer tiles
    expert: tl.tensor
    first_slot: tl.tensor
    first_place: tl.tensor  # in the order


@triton.jit
def expert_of(ids: tl.tensor, choice: tl.tensor, wanted: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """-1 for an id that names no expert."""
    expert = tl.load(ids + choice, wanted, 0).to(tl.int64)
    return tl.where((expert >= 0) & (expert < experts) & wanted, expert, -1).to(tl.int32)


@triton.jit
def row_tile(ids: tl.tensor, table: tl.tensor, number: tl.tensor, EXPERTS: tl.constexpr) -> RowTile:
    if table is None:
        expert = expert_of(ids, number, True, EXPERTS)
        tile = RowTile((expert >= 0).to(tl.int32), expert, number, number)
    else:
        entry = table + HEADER + number * ENTRY
        tile = RowTile(tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3))
    return tile


@triton.jit
def progress_of(table: tl.tensor, number: tl.tensor) -> tl.tensor:
    return table + (HEADER + ENTRY - 1) + number * ENTRY


@triton.jit
def slot_of(tile: RowTile, row: tl.tensor) -> tl.tensor:
    """Rows past the tile's last repeat that."""
    return tile.first_slot + tl.minimum(row, tile.rows - 1)


@triton.jit
def choice_of(order: tl.tensor, tile: RowTile, row: tl.tensor) -> tl.tensor:
    place = tile.first_place + tl.minimum(row, tile.rows - 1)
    return place if order is None else tl.load(order + place)


@triton.jit
def row_of_a(choice: tl.tensor, tile: RowTile, row: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return (slot_of(tile, row) if P.gate is None else choice // P.top_k).to(tl.int64)


@triton.jit
def row_of_b(column: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """A multiply's columns are always interleaved: a gate's sum, then its partner's."""
    return column if not P.is_gated or P.interleaved else (column >> 1) + (column & 1) * (P.width // 2)
