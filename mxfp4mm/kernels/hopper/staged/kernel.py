"""The staged kernel."""

from typing import NamedTuple

import triton.language as tl

from ...base import axis_index, code_offset, compile_time, gl, gluon_jit, row_major_layout, scale_offset
from ...epilogue import load_bias
from ...tiles import Tile, first_weight_row, this_tile
from ..common.decoder import (
    E4M3_RUNGS,
    E4M3_UNIT_RUNG,
    FIRST_RUNG,
    decode_to_e4m3,
    decode_words,
    largest_small_scale,
    row_maximum,
    small_gain,
    wide_type,
)
from ..common.overlap import await_earlier_launches, let_next_launch_start
from ..common.ptx import SYNC_ANY, block_barrier, hopper, ptx, thread_number, warp_number
from ..common.store import add_splits, store_parts
from .rings import (
    Place,
    Source,
    Weights,
    await_slabs,
    copy_slabs,
    copy_weights,
    init_slab_barriers,
    prefetch_weights,
    read_weights,
)
from .slabs import to_slabs

# Gluon renamed this after Triton 3.6.
_HAS_REINTERPRET = tl.constexpr(bool(gl) and hasattr(gl.shared_memory_descriptor, "reinterpret"))


class Activations(NamedTuple):
    slabs: tl.tensor  # the first byte of the block's share, in memory
    scales: tl.tensor  # with 8 bits, those of the tile's tokens


@compile_time
def _mma_layout(warps: int, block_m: int, bits: int) -> object:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, block_m, 256 // bits])


@gluon_jit
def _slab_of(
    memory: "gl.shared_memory_descriptor", index: tl.tensor, dtype: tl.constexpr, ROWS: tl.constexpr
) -> "gl.shared_memory_descriptor":
    """Number `index` of the slabs that `memory` would hold, were they of this type and height."""
    BITS: tl.constexpr = dtype.primitive_bitwidth
    shape: tl.constexpr = [memory.shape[0] * memory.shape[1] // ROWS, ROWS, 512 // BITS]
    if _HAS_REINTERPRET:
        slabs = memory.reinterpret(dtype, shape, gl.NVMMASharedLayout(64, BITS))
    else:
        slabs = memory._reinterpret(dtype, shape, gl.NVMMASharedLayout(64, BITS))
    return slabs.index(index)


@gluon_jit
def _load_pairs(a: tl.tensor, tile: Tile, step: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """A step of unrounded A as [part, row, 64]. Four lanes hold a row's four groups, or parts of them."""
    WIDTH: tl.constexpr = min(max(T.block_m * 32 // T.block_n, 4), 16)
    layout: tl.constexpr = row_major_layout([T.parts, T.block_m, 64], WIDTH, gl.num_warps())
    row = axis_index(T.block_m, 1, 3, layout)
    pair = (step * T.parts + axis_index(T.parts, 0, 3, layout)) * 64 + axis_index(64, 2, 3, layout)
    present = row < tile.rows if T.whole else (row < tile.rows) & (pair < T.k // 2)
    return gl.load(a + (tile.first_row + row).to(gl.int64) * (T.k // 2) + pair, present, 0)


@gluon_jit
def _widen_slab(
    memory: "gl.shared_memory_descriptor", slab: tl.tensor, to: tl.tensor, scales: tl.tensor, T: tl.constexpr
) -> None:
    """Write the values of an e4m3 `slab` as the two 16-bit slabs from `to`."""
    layout: tl.constexpr = row_major_layout([T.block_m, 64], 16, gl.num_warps())
    values = _slab_of(memory, slab, gl.float8e4nv, T.block_m).load(layout).to(gl.float32)
    values = (values * gl.load(scales + axis_index(T.block_m, 0, 2, layout))).to(gl.bfloat16)
    halves = gl.split(values.reshape(T.block_m, 2, 2, 4, 2, 2).permute(0, 1, 5, 3, 2, 4).reshape(T.block_m, 32, 2))
    for u in gl.static_range(2):
        memory.index(to + u).store(halves[u])


@gluon_jit
def _by_row(both: tl.tensor, weights: Weights) -> tl.tensor:
    """The two low bytes of `both` as [1, row, 1], to go with the words of `weights`."""
    layout: tl.constexpr = weights.first_words.type.layout
    return gl.where(axis_index(2, 1, 3, layout) == 1, both >> 8 & 0xFF, both & 0xFF)


@gluon_jit
def _lowest_scales(weights: Weights) -> tl.tensor:
    """The two rows' scale bytes at e4m3's lowest rung, side by side. The bounds keep such sums inside fp32."""
    top, low = row_maximum(weights.scales & 0xFF), row_maximum(weights.scales >> 8 & 0xFF)
    top, low = gl.minimum(gl.maximum(top, 40), 200), gl.minimum(gl.maximum(low, 40), 200)
    return top - FIRST_RUNG | low - FIRST_RUNG << 8


@gluon_jit
def _misfit(weights: Weights, lowest: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Whether one of this lane's two scales is beyond the cheaper decoder."""
    misfit = gl.to_tensor(False)
    for shift in gl.static_range(0, 16, 8):
        byte = weights.scales >> shift & 0xFF
        if T.bits == 8:
            misfit |= ((byte - (lowest >> shift & 0xFF)).to(gl.uint32) >= E4M3_RUNGS) & (
                weights.blank >> shift & 1 == 0
            )
        else:
            misfit |= byte > largest_small_scale(wide_type(T.bits, T.fp16))
    return misfit


@gluon_jit
def _staged_step(
    total: tl.tensor,
    weights: Weights,
    lap: tl.tensor,
    stage: tl.tensor,
    memory: "gl.shared_memory_descriptor",
    a: Activations,
    source: Source,
    lowest: tl.tensor,
    place: Place,
    T: tl.constexpr,
    CHEAP: tl.constexpr,
) -> tl.tuple:
    """Multiply one step, and meanwhile refill the rings and read the next step's weights.

    CHEAP is e4m3 for 8 bits, and else the SMALL decoder.
    """
    WARPS: tl.constexpr = gl.num_warps()
    BITS: tl.constexpr = 8 if T.bits == 8 and CHEAP else 16
    mma: tl.constexpr = _mma_layout(WARPS, T.block_m, BITS)
    # Where registers are short, ptxas would wait for every MMA as soon as it is issued.
    IN_FLIGHT: tl.constexpr = 1 if T.block_m == 256 else 2
    step = lap * T.stages + stage
    byte = _by_row(weights.scales, weights)
    # Only ptxas knows that this is zero. LLVM would keep every slab's descriptor in registers, all through the loop.
    chunk = (step if T.fused else stage) * T.parts + place.part + ptx("mov.u32 $0, 0;", ())
    for i in gl.static_range(4):
        words = weights.last_words if i // 2 else weights.first_words
        if BITS == 8:
            values = decode_to_e4m3(gl.split(words)[i % 2][:, :, None], byte - _by_row(lowest, weights))
            values = values.reshape(WARPS, 8, 4, 2, 2, 4).permute(0, 3, 1, 4, 2, 5).reshape(16 * WARPS, 32)
            slab = _slab_of(memory, 2 * chunk + i // 2, gl.float8e4nv, T.block_m).slice(32 * (i % 2), 32, 1)
        else:
            values = decode_words(words, byte, i % 2, CHEAP, memory.dtype).reshape(WARPS, 8, 4, 2, 2, 2, 2)
            values = values.permute(0, 3, 1, 4, 6, 2, 5).reshape(16 * WARPS, 32)
            spare = 2 * (T.stages * T.parts + place.part)
            slab = memory.index(spare + i % 2 if T.bits == 8 else 4 * chunk + i % 2 * 2 + i // 2)
        values = gl.convert_layout(values, gl.DotOperandLayout(0, mma, 32 // BITS), assert_trivial=True)
        if i == 0 and not T.fused:
            await_slabs(stage, lap if CHEAP else lap + (T.steps + T.stages - 1 - stage) // T.stages, place, T)
        if T.bits == 8 and not CHEAP and i % 2 == 0:
            total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(0, deps=[total]))
            block_barrier()
            for part in range(T.parts):
                _widen_slab(memory, 2 * (stage * T.parts + part) + i // 2, 2 * (T.stages * T.parts + part), a.scales, T)
            hopper.fence_async_shared()
            block_barrier()
        total = hopper.warpgroup_mma(values, slab.permute((1, 0)), total, is_async=True)
        total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(IN_FLIGHT, deps=[total]))
        if i == 0:
            copy_weights(source, step + T.stages, stage, place, T)
            following = (source.first_step + step + 1) * T.parts + place.part
            following = read_weights(following, (stage + 1) % T.stages, place, T)
        if i == 1 and not T.fused and T.stages < T.steps:
            # Only this step's MMAs are in flight now, so the last step's slabs are free.
            block_barrier()
            ahead = step + T.stages - 1
            copy_slabs(a.slabs, ahead, (stage + T.stages - 1) % T.stages, (step > 0) & (ahead < T.steps), place, T)
    return total, following


@gluon_jit
def _start_weights(source: Source, place: Place, T: tl.constexpr) -> None:
    for stage in gl.static_range(T.stages):
        copy_weights(source, stage, stage, place, T)


@gluon_jit
def _start_slabs(a: Activations, place: Place, T: tl.constexpr) -> None:
    for stage in gl.static_range(T.stages):
        copy_slabs(a.slabs, stage, stage, stage < T.steps, place, T)


@gluon_jit
def _cheap_sums(
    memory: "gl.shared_memory_descriptor", a: Activations, source: Source, place: Place, T: tl.constexpr
) -> tl.tuple:
    """The warps' sums by the cheaper decoder, and whether this lane met a scale that makes them wrong."""
    mma: tl.constexpr = _mma_layout(gl.num_warps(), T.block_m, 8 if T.bits == 8 else 16)
    total = hopper.warpgroup_mma_init(gl.zeros([16 * gl.num_warps(), T.block_m], gl.float32, mma))
    weights = read_weights(source.first_step * T.parts + place.part, 0, place, T)
    lowest = _lowest_scales(weights) if T.bits == 8 else 0
    misfit = gl.to_tensor(False)
    for lap in range(T.steps // T.stages):
        for stage in gl.static_range(T.stages):  # Unrolled, each stage's addresses are constants.
            misfit |= _misfit(weights, lowest, T)
            total, weights = _staged_step(total, weights, lap, stage, memory, a, source, lowest, place, T, True)
    last = gl.to_tensor(T.steps // T.stages)
    for stage in gl.static_range(T.steps % T.stages):
        misfit |= _misfit(weights, lowest, T)
        total, weights = _staged_step(total, weights, last, stage, memory, a, source, lowest, place, T, True)

    wide: tl.constexpr = _mma_layout(gl.num_warps(), T.block_m, 16)
    sums = gl.convert_layout(hopper.warpgroup_mma_wait(0, deps=[total]), wide, assert_trivial=True)
    if T.bits == 8:
        unit = (lowest >> (axis_index(sums.shape[0], 0, 2, wide) & 8) & 0xFF) + E4M3_UNIT_RUNG << 23
        sums = sums * unit.to(gl.float32, bitcast=True) * gl.load(a.scales + axis_index(T.block_m, 1, 2, wide))
    else:
        sums *= 2.0 ** small_gain(memory.dtype)
    return sums, misfit


@gluon_jit
def _general_sums(
    memory: "gl.shared_memory_descriptor", a: Activations, source: Source, place: Place, T: tl.constexpr
) -> tl.tensor:
    """The same sums over again, for any scales."""
    ptx("cp.async.wait_group 0;", ())
    _start_weights(source, place, T)
    if not T.fused:
        _start_slabs(a, place, T)
    mma: tl.constexpr = _mma_layout(gl.num_warps(), T.block_m, 16)
    total = hopper.warpgroup_mma_init(gl.zeros([16 * gl.num_warps(), T.block_m], gl.float32, mma))
    weights = read_weights(source.first_step * T.parts + place.part, 0, place, T)
    for step in range(T.steps):
        lap, stage = step // T.stages, step % T.stages
        total, weights = _staged_step(total, weights, lap, stage, memory, a, source, 0, place, T, False)
    return hopper.warpgroup_mma_wait(0, deps=[total])


@gluon_jit(do_not_specialize=["m"])
def staged_kernel(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_scales: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    m: tl.tensor,
    T: tl.constexpr,
) -> None:
    """A block holds a tile of C over one share of K. Its warps form `parts` that share that again.

    A warp holds 16 rows of B: eight from each of two strips, whose scales lie side by side.
    It copies them through a ring of its own. Lane 4 r + c decodes group c of two of the rows.
    A's slabs serve all warps of a part. They come through a ring from `slab_kernel`, which
    may still be running; or, if `fused`, the block makes those of its whole share first.
    `partials` and `arrivals` are touched only where blocks share K, and `token_scales` with 8 bits.
    """
    let_next_launch_start()
    tile = this_tile(m, T.block_m, T.block_n)
    slab_shape: tl.constexpr = [T.shared_bytes // (64 * T.block_m), T.block_m, 32]
    memory = gl.allocate_shared_memory(wide_type(T.bits, T.fp16), slab_shape, gl.NVMMASharedLayout(64, 16))
    thread, warp = thread_number(), warp_number()
    part = (warp.to(gl.uint32) // (T.block_n // 16)).to(gl.int32) if T.parts > 1 else gl.to_tensor(0)
    place = Place(ptx("mov.u32 $0, global_smem;", ()), thread, warp, part)

    first_step = tile.split * T.steps
    strips = (thread & (2 * T.block_n - 64)) // 2  # the first row of this thread's two
    weight_row = first_weight_row(tile) + strips
    column, group = (thread >> 2 & 8) + (thread & 7), thread >> 3 & 3
    source = Source(
        codes + weight_row * (T.k // 2) + code_offset(column, 4 * part + group, T.k),
        scales + weight_row * ((T.k + 255) // 256 * 8) + scale_offset(column, group, T.k),
        gl.where(tile.first_column + strips < T.n, T.k // 32 - 4 * part - group, 0),
        first_step,
    )

    a_slabs = a + (tile.first_row.to(gl.int64) // T.block_m * T.splits * T.steps + first_step) * T.a_stage_bytes
    tokens = Activations(a_slabs, token_scales + tile.first_row)
    if not T.fused:
        for step in gl.static_range(min(T.stages, T.steps)):
            prefetch_weights(source, step, place, T)
        init_slab_barriers(place, T)
        block_barrier()
    await_earlier_launches()

    loaded = ()  # type: tuple
    for step in gl.static_range(T.steps if T.fused else 0):
        loaded += (_load_pairs(a, tile, first_step + step, T),)
    if not T.fused:
        _start_slabs(tokens, place, T)
    if not T.fused or m > 0:  # Always so. The branch keeps A's loads ahead of the flood of B.
        _start_weights(source, place, T)
    mma: tl.constexpr = _mma_layout(gl.num_warps(), T.block_m, 16)
    if bias is not None:
        row = axis_index(16 * gl.num_warps(), 0, 2, mma)
        biases = load_bias(
            bias, tile, row % T.block_n // 32 * 32 + (row & 8) * 2 + (row & 16) // 2 + row % 8, part == 0, T
        )
    if T.fused:
        for step in gl.static_range(T.steps):
            slabs = to_slabs(loaded[step], T).reshape(4 * T.parts * T.block_m, 32)
            _slab_of(memory, step, memory.dtype, slabs.shape[0]).store(slabs)
        hopper.fence_async_shared()
        block_barrier()

    sums, misfit = _cheap_sums(memory, tokens, source, place, T)
    if ptx(SYNC_ANY, (misfit.to(gl.int32),)) != 0:
        sums = _general_sums(memory, tokens, source, place, T)
    if bias is not None:
        sums += biases
    parts = sums.reshape(T.parts, T.block_n // 32, 2, 2, 8, T.block_m)
    parts = parts.permute(0, 5, 1, 3, 2, 4).reshape(T.parts, T.block_m, T.block_n)
    if T.splits == 1:
        store_parts(out, parts, tile, T)
    else:
        share = store_parts(partials + tile.split.to(gl.int64) * m * T.width, parts, tile, T)
        if not T.fused:  # Else no launch came first to clear `arrivals`, and the reduce kernel follows.
            add_splits(out, partials, arrivals, share, tile, m, warp, T)
