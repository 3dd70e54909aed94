"""Which tile a program works on. Where it has one, the grid is (row tiles, column tiles, splits of K)."""

from typing import NamedTuple

import triton
import triton.language as tl

from .base import cdiv
from .problem import Problem


class Tile(NamedTuple):
    first_row: tl.tensor
    rows: tl.tensor  # those of A from `first_row` on, which may be more than the tile holds
    first_column: tl.tensor
    width: tl.tensor  # of C
    split: tl.tensor


def grid_for(problem: Problem, block_m: int, block_n: int, splits: int = 1) -> tuple[int, int, int]:
    return cdiv(problem.m, block_m), cdiv(problem.n, block_n), splits


@triton.jit
def this_tile(m: tl.tensor, width: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> Tile:
    first_row = tl.program_id(0) * BLOCK_M
    return Tile(first_row, m - first_row, tl.program_id(1) * BLOCK_N, width, tl.program_id(2))


@triton.jit
def first_weight_row(tile: Tile) -> tl.tensor:
    return tile.first_column.to(tl.uint32).to(tl.int64)
