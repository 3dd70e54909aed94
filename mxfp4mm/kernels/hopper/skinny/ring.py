"""A warp's own ring of stages in shared memory. No other warp touches it, so it needs no barriers.

A stage holds a chunk: each strip's codes and then blocks of scales, both as they lie in memory; then the rows of A, as
[half of the chunk][row][128 bytes], whose pieces of 16 bytes are swizzled so that reads miss each other's banks.
A *lean* ring holds twice the rows in the same bytes: it keeps A only once, after its stages.
"""

import dataclasses
from typing import NamedTuple

import triton.language as tl

from ...common.base import code_offset, gl, gluon_jit
from ...common.scales import block_of, scale_at
from ..common.chunks import row_place
from ..common.copies import copy, l2_policy, place_for_policy
from ..common.launch import shared_limit
from ..common.ptx import thread_number

STAGES = tl.constexpr(2)  # More warps do more for an SM than more stages.


@dataclasses.dataclass(frozen=True)
class Ring:
    strips: int
    blocks: int  # of scales, each for 32 rows of B
    rows: int  # of A: four, or a multiple of eight
    whole: bool  # K has no half chunk.
    is_lean: bool
    rows_at: int  # in a stage, or in a lean ring
    stage_bytes: int
    ring_bytes: int

    @staticmethod
    def of(strips: int, blocks: int, rows: int, k: int, is_lean: bool = False) -> "Ring":
        of_b = 1024 * strips + 256 * blocks
        stage_bytes, rows_at = (of_b, STAGES.value * of_b) if is_lean else (of_b + 256 * rows, of_b)
        ring_bytes = STAGES.value * stage_bytes + is_lean * 256 * rows
        return Ring(strips, blocks, rows, k % 128 == 0, is_lean, rows_at, stage_bytes, ring_bytes)

    def bytes_for(self, warps: int, ctas: int) -> int:
        """Of a CTA. With room for more than so many, those that start early would crowd on the first free SMs."""
        return max(warps * self.ring_bytes, shared_limit(ctas + 1)) + 8


class Source(NamedTuple):
    """The addresses of the 16 bytes that a lane copies first, from its warp's first chunk."""

    strips: tl.tuple
    blocks: tl.tuple  # Each half of the warp copies one block of a pair.
    rows: tl.tuple  # Each eighth copies one row of four.
    has_rows: tl.tuple
    scale_places: tl.tuple  # those of each strip's top and low row, from that of row r of the first block
    chunk: tl.tensor
    left: tl.tensor  # values of K, from that chunk on
    warps: tl.tensor  # that take turns along K: a power of two


@gluon_jit
def own_lane() -> tl.tensor:
    return (thread_number() & 31).to(gl.uint32)


@gluon_jit
def strips_from(codes: tl.tensor, row: tl.tensor, chunk: tl.tensor, k: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    lane, strips = own_lane(), ()  # type: tl.tensor, tuple
    codes += code_offset((row + (lane & 15)).to(gl.int64), 4 * chunk.to(gl.uint32) + (lane >> 4), k)
    for strip in gl.static_range(COUNT):
        strips += (codes + gl.cast(strip * 8 * k, gl.uint32),)
    return strips


@gluon_jit
def blocks_at(
    scales: tl.tensor, row: tl.tensor, apart: tl.tensor, chunk: tl.tensor, k: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """The block that holds a `row`, and that of the row so far `apart`."""
    lane = own_lane()
    scales += scale_at(((row + (lane >> 4) * apart) >> 5 << 5).to(gl.int64), 0, k, FORMAT)
    return scales + (block_of(chunk.to(gl.uint32), FORMAT) * 256 + (lane & 15) * 16)


@gluon_jit
def scale_places(first: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """For so many strips, from the `first` row among those of a stage's blocks. Mostly these are constants."""
    r, places = thread_number() >> 2 & 7, ()  # type: tl.tensor, tuple
    for strip in gl.static_range(COUNT):
        top, further = first + strip % 2 * 16 + r, strip // 2 * 256 - 4 * r
        places += ((row_place(top) + further, row_place(top + 8) + further),)
    return places


@gluon_jit
def row_at(a: tl.tensor, row: tl.tensor, chunk: tl.tensor, k: tl.tensor, TURN: tl.constexpr) -> tl.tensor:
    """A lane copies every fourth row. The swizzle of odd turns differs, and is applied here to save an address."""
    return a + row.to(gl.int64) * (2 * k) + (256 * chunk.to(gl.uint32) + (own_lane() & 7 ^ TURN % 2 * 2) * 16)


@gluon_jit
def piece_at(row: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """Among eight rows of A. The swizzle suits a read of one piece of each, or of four pieces of two."""
    return 128 * row + 16 * (piece ^ (row & 1) * 4 ^ row >> 1)


@gluon_jit
def _copy_rows(
    stage: tl.tensor, source: Source, chunks: tl.tensor, lane: tl.tensor, HALF: tl.constexpr, T: tl.constexpr
) -> None:
    for i in gl.static_range(T.rows // 4):
        to = stage + piece_at(lane >> 3, lane & 7) + (T.rows_at + 128 * T.rows * HALF + 512 * i)
        copy(to, source.rows[i] + 256 * chunks + 128 * HALF, source.has_rows[i])


@gluon_jit
def _copy_codes(to: tl.tensor, source: Source, chunks: tl.tensor, HALF: tl.constexpr, T: tl.constexpr) -> None:
    for strip in gl.static_range(T.strips):
        copy(to + 1024 * strip + 512 * HALF, source.strips[strip] + 1024 * chunks + 512 * HALF, True, l2_policy(True))


@gluon_jit
def fill(
    stage: tl.tensor,
    source: Source,
    step: tl.tensor,
    lane: tl.tensor,
    WEIGHTS: tl.constexpr,
    ROWS: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Start copying the WEIGHTS of a `step`'s chunk, its ROWS of A, or both, if K reaches it."""
    chunks = gl.cast(step * source.warps, gl.uint32).to(gl.int64)
    left = source.left - step * (128 * source.warps)
    if left > 0:
        to = place_for_policy(stage, 16 * lane)
        for i in gl.static_range(len(source.blocks) if WEIGHTS else 0):
            at = source.blocks[i] + block_of(chunks, T.format) * 256
            copy(to + 1024 * T.strips + 512 * i, at, (lane < 16) | (2 * i + 1 < T.blocks), l2_policy(True))
        for half in gl.static_range(2):
            if half == 0 or T.whole or left > 64:
                if WEIGHTS:
                    _copy_codes(to, source, chunks, half, T)
                if ROWS:
                    _copy_rows(stage, source, chunks, lane, half, T)
