"""Which tile a block works on. Where it has one, the grid is (row tiles, column tiles, splits of K)."""

from typing import NamedTuple

import triton
import triton.language as tl

from .base import cdiv
from .problem import Problem


class Tile(NamedTuple):
    first_row: tl.tensor
    rows: tl.tensor  # those of A from `first_row` on, which may be more than the tile holds
    first_column: tl.tensor
    split: tl.tensor
    number: tl.tensor  # among the tiles of C


def grid_for(problem: Problem, block_m: int, block_n: int, splits: int = 1) -> tuple[int, int, int]:
    return cdiv(problem.m, block_m), cdiv(problem.n, block_n), splits


@triton.jit
def tile_at(m: tl.tensor, row_tile: tl.tensor, column_tile: tl.tensor, block_m: tl.tensor, block_n: tl.tensor) -> Tile:
    number = column_tile * tl.num_programs(0) + row_tile
    return Tile(row_tile * block_m, m - row_tile * block_m, column_tile * block_n, tl.program_id(2), number)


@triton.jit
def this_tile(m: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> Tile:
    return tile_at(m, tl.program_id(0), tl.program_id(1), BLOCK_M, BLOCK_N)


@triton.jit
def first_weight_row(tile: Tile) -> tl.tensor:
    return tile.first_column.to(tl.uint32).to(tl.int64)
