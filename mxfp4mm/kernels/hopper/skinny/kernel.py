"""The skinny kernel for a linear layer."""

import dataclasses

import triton.language as tl

from ...common.base import gl, gluon_jit
from ...common.epilogue import load_bias, store
from ...common.scales import block_of, row_scale_at, scale_at
from ...common.tiles import Tile
from ..common.cluster import meet_cluster, read_from
from ..common.decoder import NVFP4_GAIN
from ..common.pdl import await_earlier_launches, let_next_launch_start, prefetch
from ..common.ptx import (
    block_barrier,
    claim_shared_memory,
    ptx,
    read_four_words,
    thread_number,
    warp_number,
    write_four_words,
)
from .mainloop import fill_ring, skinny_mainloop
from .ring import Ring, Source, blocks_at, own_lane, row_at, scale_places, strips_from


@dataclasses.dataclass(frozen=True)
class Tiling(Ring):
    """All that is compiled in, beside the types."""

    fp16: bool
    format: str
    layout: str
    splits: int
    shared_bytes: int


@gluon_jit
def _prefetch(
    codes: tl.tensor, scales: tl.tensor, row: tl.tensor, chunk: tl.tensor, k: tl.tensor, T: tl.constexpr
) -> None:
    """Ask L2 for the CTA's first step, which starts at a `chunk`. More would delay the launch before."""
    warp, values = warp_number(), gl.minimum(k - 128 * chunk, 128 * gl.num_warps())
    for first in gl.static_range(0, T.strips, gl.num_warps()):
        at = codes + (row + 16 * (first + warp).to(gl.uint32)).to(gl.int64) * (k >> 1) + 1024 * chunk
        prefetch(at, 8 * values, (first + warp < T.strips) & (values > 0))
    block = gl.num_warps() - 1 - warp
    at = scales + scale_at(((row >> 5) + block.to(gl.uint32)).to(gl.int64) * 32, 0, k, T.format)
    size = 256 * (block_of(values - 1 >> 7, T.format) + 1)
    prefetch(at + block_of(chunk, T.format) * 256, size, (block < T.blocks) & (values > 0))


@gluon_jit
def _added(at: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """The four sums that lie `at` the same place in every warp's ring."""
    total = (0.0,) * 4  # type: tuple
    for split in gl.static_range(T.splits):
        for warp in gl.static_range(gl.num_warps()):
            further = warp * T.ring_bytes
            words = read_four_words(at + further) if T.splits == 1 else read_from(split, at, further)
            added = ()  # type: tuple
            for i in gl.static_range(4):
                added += (total[i] + words[i].to(gl.float32, bitcast=True),)
            total = added
    return total


@gluon_jit
def _write(
    out: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    acc: tl.tuple,
    shared: tl.tensor,
    tile: Tile,
    k: tl.tensor,
    T: tl.constexpr,
) -> None:
    """Each warp leaves its sums in its ring. The warps then take turns to add those of a strip and eight rows."""
    EIGHTS: tl.constexpr = len(acc[0])
    lane, warp = thread_number() & 31, warp_number()
    for piece in gl.static_range(T.strips * EIGHTS):
        at = shared + warp * T.ring_bytes + 512 * piece + 16 * lane
        write_four_words(at, acc[piece // EIGHTS][piece % EIGHTS])
    meet_cluster() if T.splits > 1 else block_barrier()
    own = gl.zeros([32 * gl.num_warps()], gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    for piece in range(T.splits * warp + gl.program_id(0) % T.splits, T.strips * EIGHTS, T.splits * gl.num_warps()):
        top, row = piece // EIGHTS * 16 + (lane >> 2), piece % EIGHTS * 8 + 2 * (lane & 3)
        units, biases = (), ()  # type: tuple, tuple
        for low in gl.static_range(2):
            if T.format == "nvfp4":
                units += (gl.load(row_scale_at(scales, tile.first_column + top + 8 * low, k)) * 2.0**NVFP4_GAIN,)
            if bias is not None:
                biases += (load_bias(bias, tile, top + 8 * low, True),)
        sums = _added(shared + 512 * piece + 16 * lane, T)
        for i in gl.static_range(4):
            total = sums[i] * units[i // 2] if len(units) > 0 else sums[i]
            total = total + biases[i // 2] if len(biases) > 0 else total
            store(out, own.to(gl.float32) + total, tile, own + (row + i % 2), own + (top + i // 2 * 8))
    if T.splits > 1:
        meet_cluster()  # A CTA's shared memory must outlast the other's reads.


@gluon_jit(do_not_specialize=["m", "n", "k", "width", "row_tiles"])
def skinny_kernel(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    width: tl.tensor,
    row_tiles: tl.tensor,
    T: tl.constexpr,
) -> None:
    """A CTA holds a tile of C, or as one of a cluster half its K. Each warp holds the whole tile, for its own chunks.

    The last tile ends at N, so it may write some columns again, with the same bits.
    """
    split_k = (k + 256 * T.splits - 1) // (256 * T.splits) * 256
    shared, warp, number = claim_shared_memory(T.shared_bytes), warp_number(), gl.program_id(0).to(gl.uint32)
    first_chunk, number = (number % T.splits).to(gl.int32) * (split_k // 128), number // T.splits
    first_row = (number % row_tiles.to(gl.uint32)).to(gl.int32) * T.rows
    first = gl.minimum(number // row_tiles.to(gl.uint32) * T.strips, (n >> 4).to(gl.uint32) - T.strips) * 16
    tile = Tile(first_row, gl.minimum(m - first_row, T.rows), first.to(gl.int32), width, 0)
    _prefetch(codes, scales, first, first_chunk, k, T)
    last = gl.minimum(tile.first_column + thread_number() % 8 * (2 * T.strips + 1), width - 1)
    if bias is not None:
        ptx("prefetch.global.L2 [$1];", (bias + last,))
    if T.format == "nvfp4":
        ptx("prefetch.global.L2 [$1];", (row_scale_at(scales, last, k),))

    chunk, own_row, blocks, rows, has_rows = first_chunk + warp, own_lane() >> 3, (), (), ()  # type: tl.tensor, tl.tensor, tuple, tuple, tuple
    for block in gl.static_range(0, T.blocks, 2):
        blocks += (blocks_at(scales, first + 32 * block, 32, chunk, k, T.format),)
    for row in gl.static_range(0, T.rows, 4):
        rows += (row_at(a, first_row.to(gl.uint32) + own_row + row, chunk, k, row // 4),)
        has_rows += (own_row.to(gl.int32) + row < tile.rows,)
    places = scale_places(tile.first_column & 16 * (T.strips % 2), T.strips)
    left = gl.minimum(128 * first_chunk + split_k, k) - 128 * chunk
    strips = strips_from(codes, first, chunk, k, T.strips)
    source = Source(strips, blocks, rows, has_rows, places, chunk, left, gl.num_warps())
    await_earlier_launches()
    let_next_launch_start()
    ring = shared + warp * T.ring_bytes
    fill_ring(source, ring, True, True, T)
    _write(out, scales, bias, skinny_mainloop(source, ring, T), shared, tile, k, T)
