"""How the staged and the persistent kernel divide a multiply among CTAs.

A *work tile* is a tile of C over all of K, or over one split of it. The whole tiles come first. Split-K for only the
last wave fills the card to the end, with few partials to add. Those work tiles are numbered split by split,
unless they are *clustered*: a tile's two splits are then neighbours.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...common.base import cdiv
from ...common.problem import Problem
from ...common.tiles import Tile
from .launch import sm_count

_BAND = tl.constexpr(4)


class Work(NamedTuple):
    """Integers on the host, and a kernel's arguments."""

    m: Any
    n: Any
    k: Any
    width: Any
    block_m: Any
    row_tiles: Any
    column_tiles: Any
    whole_tiles: Any
    split_tiles: Any
    work_tiles: Any
    steps: Any  # along all of K
    split_steps: Any  # of each split but the last


UNSPECIALISED = [name for name in Work._fields if name != "width"]  # An aligned width allows wide stores.


def divide(problem: Problem, block_m: int, block_n: int, step: int, splits: int, last_wave: bool) -> Work:
    """K goes in steps of `step` values. There are fewer `splits` than asked for if some would be empty."""
    row_tiles, column_tiles, steps = cdiv(problem.m, block_m), cdiv(problem.n, block_n), cdiv(problem.k, step)
    tiles, split_steps = row_tiles * column_tiles, cdiv(steps, splits)
    splits = cdiv(steps, split_steps)
    split_tiles = 0 if splits == 1 else tiles % sm_count() if last_wave else tiles
    counts = row_tiles, column_tiles, tiles - split_tiles, split_tiles, tiles + (splits - 1) * split_tiles
    return Work(*problem.shape, problem.width, block_m, *counts, steps, split_steps)


def can_cluster(work: Work) -> bool:
    return work.work_tiles - work.whole_tiles == 2 * work.split_tiles > 0 and work.whole_tiles % 2 == 0


class WorkTile(NamedTuple):
    tile: Tile
    first_step: tl.tensor
    steps: tl.tensor


@triton.jit
def work_tile_at(number: tl.tensor, work: Work, clustered: tl.tensor, block_n: tl.tensor) -> WorkTile:
    """Tiles go along bands of a few row tiles, so that those which run together share much in L2.

    A CTA can do nothing until it knows its work tile, so divisions are skipped where they can be.
    """
    split, first, steps = 0, 0, work.steps
    if number >= work.whole_tiles:
        later = number - work.whole_tiles
        if clustered:
            split, number = later & 1, work.whole_tiles + (later >> 1)
        else:
            split = _quotient(later, work.split_tiles)
            number -= split * work.split_tiles
        steps = tl.minimum(work.split_steps, work.steps - split * work.split_steps)
    if work.row_tiles > _BAND:
        first = _quotient(number, _BAND * work.column_tiles) * _BAND
    within, band = number - first * work.column_tiles, tl.minimum(work.row_tiles - first, _BAND)
    column = tl.where(band == 3, (within.to(tl.uint32) // 3).to(tl.int32), within >> (band >> 1))  # 1, 2 or 4
    first_row = (first + within - column * band) * work.block_m
    rows = tl.minimum(work.m - first_row, work.block_m)
    return WorkTile(Tile(first_row, rows, column * block_n, work.width, split), split * work.split_steps, steps)


@triton.jit
def _quotient(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (x.to(tl.uint32) // y.to(tl.uint32)).to(tl.int32)
