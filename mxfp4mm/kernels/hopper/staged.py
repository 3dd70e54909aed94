"""For more work: through shared memory to warpgroup MMAs.

The copies are PTX on plain addresses, because Gluon would put barriers between its own.
"""

import dataclasses
from typing import NamedTuple

import triton
import triton.language as tl

from ...submission import axis_index, code_offset, compile_time, gl, gluon_jit, row_major_layout, scale_offset
from .decoder import decode_words, weight_factor
from .ptx import SYNC_ANY, block_barrier, hopper, ptx
from .rounding import round_to_slabs
from .store import place_in_c, store_parts


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The sizes that `staged_kernel` works with. Shared memory holds A, then B, then barriers."""

    n: int
    k: int
    block_m: int
    block_n: int
    parts: int  # sets of warps that share K inside a block
    splits: int  # blocks that share K
    steps: int  # a step is one chunk for each part
    stages: int
    fused: bool
    whole: bool  # no tile reaches past N or K
    a_stage_bytes: int
    b_stage_bytes: int
    b_ring: int
    barriers: int
    shared_bytes: int


class Place(NamedTuple):
    """Where a thread stands in its block. These scalars differ between threads."""

    shared: tl.tensor  # the address of the block's shared memory
    thread: tl.tensor
    warp: tl.tensor
    part: tl.tensor


class Source(NamedTuple):
    """Where a thread copies B from."""

    codes: tl.tensor
    scales: tl.tensor
    groups_left: tl.tensor  # from its first group to the end of K; none for a row past N
    first_step: tl.tensor


class Weights(NamedTuple):
    """A lane's group of two rows of B. The words are [thread, row, word]."""

    first_words: tl.tensor
    last_words: tl.tensor
    scales: tl.tensor  # the two rows' bytes, in the low half


class Progress(NamedTuple):
    step: tl.tensor
    stage: tl.tensor  # the step's place in the rings
    phase: tl.tensor  # of that stage's barrier


THREAD_WEIGHT_BYTES = tl.constexpr(2 * 16 + 4)  # a step's group of two rows, and the word that holds their scales
_LARGE_SCALES = tl.constexpr(0x8080)  # the bits that the SMALL decoder needs clear

_COPY_WEIGHTS = tl.constexpr("""{
    .reg .pred wanted;
    .reg .b32 scale_size;
    setp.ne.b32 wanted, $1, 0;
    shr.u32 scale_size, $2, 2;
    @wanted cp.async.cg.shared.global [$3], [$6], 16, $2;
    @wanted cp.async.cg.shared.global [$4], [$7], 16, $2;
    @wanted cp.async.ca.shared.global [$5], [$8], 4, scale_size;
    cp.async.commit_group;
}""")
_COPY_SLABS = tl.constexpr("""{
    .reg .pred leader;
    elect.sync _|leader, -1;
    setp.ne.and.b32 leader, $1, 0, leader;
    @leader mbarrier.arrive.expect_tx.shared.b64 _, [$3], $5;
    @leader cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$2], [$4], $5, [$3];
}""")
_INIT_BARRIER = tl.constexpr("""{
    .reg .pred owner;
    setp.ne.b32 owner, $1, 0;
    @owner mbarrier.init.shared.b64 [$2], 1;
    fence.mbarrier_init.release.cluster;
}""")
_AWAIT_BARRIER = tl.constexpr("""{
    .reg .pred done;
    again: mbarrier.try_wait.parity.shared.b64 done, [$1], $2;
    @!done bra.uni again;
}""")
# Publishes what a warp has written, counts it in at $1, and returns whether the $2 others came before it.
_ARRIVES_LAST = tl.constexpr("""{
    .reg .pred leader, last;
    .reg .b32 earlier;
    mov.b32 earlier, -1;
    bar.warp.sync -1;
    elect.sync _|leader, -1;
    @leader atom.acq_rel.gpu.global.add.u32 earlier, [$1], 1;
    bar.warp.sync -1;
    setp.eq.b32 last, earlier, $2;
    vote.sync.any.pred last, last, -1;
    selp.b32 $0, 1, 0, last;
}""")
# Gluon renamed this after Triton 3.6.
_HAS_REINTERPRET = tl.constexpr(bool(gl) and hasattr(gl.shared_memory_descriptor, "reinterpret"))


@gluon_jit
def _copy_weights(source: Source, step: tl.tensor, stage: tl.tensor, place: Place, T: tl.constexpr) -> None:
    """Start copying this thread's share of a step of B: one group of two rows, and their scales."""
    codes, scales, groups_left, first_step = source
    shared, thread, part = place.shared, place.thread, place.part
    THREADS: tl.constexpr = T.b_stage_bytes // THREAD_WEIGHT_BYTES
    ring = shared + T.b_ring + stage * T.b_stage_bytes
    slot = ring + (thread ^ (thread >> 2 & 6)) * 16  # Swizzled, so that the reads miss each other.
    chunk = (first_step + step) * T.parts
    size = 16 if T.whole else gl.where(groups_left > 4 * chunk, 16, 0)
    codes += chunk * 1024
    operands = (
        gl.cast(step < T.steps, gl.int32), gl.cast(size, gl.int32),
        slot, slot + 16 * THREADS, ring + 32 * THREADS + 4 * thread,
        codes, codes + 8 * T.k, scales + ((chunk + part) >> 1) * 256,
    )  # fmt: skip
    ptx(_COPY_WEIGHTS, operands)


@compile_time
def _await_copies(pending: int) -> str:
    return f"cp.async.wait_group {pending}; bar.warp.sync -1;"


@gluon_jit
def _read_weights(chunk: tl.tensor, stage: tl.tensor, place: Place, T: tl.constexpr) -> Weights:
    """Wait for a stage of this warp's ring, and read it."""
    shared, thread = place.shared, place.thread
    THREADS: tl.constexpr = T.b_stage_bytes // THREAD_WEIGHT_BYTES
    ring = shared + T.b_ring + stage * T.b_stage_bytes
    copier = (thread & -32) + (thread & 3) * 8 + (thread >> 2 & 7)
    ptx(_await_copies(T.stages - 1), ())
    scale_bytes = ptx("ld.shared.b32 $0, [$1];", (ring + 32 * THREADS + 4 * copier,))
    layout: tl.constexpr = gl.BlockedLayout([1], [32], [THREADS // 32], [0])
    slot = gl.zeros([THREADS], gl.int32, layout) + (ring + (copier ^ (thread & 3) * 2) * 16)
    load: tl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    top = gl.inline_asm_elementwise(load, "=r,=r,=r,=r,r", [slot], (gl.int32,) * 4, False, 1)
    low = gl.inline_asm_elementwise(load, "=r,=r,=r,=r,r", [slot + 16 * THREADS], (gl.int32,) * 4, False, 1)
    return Weights(
        gl.join(gl.join(top[0], low[0]), gl.join(top[1], low[1])),
        gl.join(gl.join(top[2], low[2]), gl.join(top[3], low[3])),
        scale_bytes >> (chunk & 1) * 16,
    )


@gluon_jit
def _copy_slabs(
    a: tl.tensor, step: tl.tensor, stage: tl.tensor, wanted: tl.tensor, place: Place, T: tl.constexpr
) -> None:
    """One thread starts copying a step of rounded A. The stage's barrier counts the bytes."""
    shared, warp = place.shared, place.warp
    operands = (
        (wanted & (warp == 0)).to(gl.int32),
        shared + stage * T.a_stage_bytes,
        shared + T.barriers + 8 * stage,
        a + step * (T.a_stage_bytes // 2),
        gl.to_tensor(T.a_stage_bytes),
    )
    ptx(_COPY_SLABS, operands)


@gluon_jit
def _load_pairs(a: tl.tensor, m: tl.tensor, step: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """A step of unrounded A as [part, row, 64]. Four lanes hold a row's four groups, or parts of them."""
    WIDTH: tl.constexpr = min(max(T.block_m * 32 // T.block_n, 4), 16)
    layout: tl.constexpr = row_major_layout([T.parts, T.block_m, 64], WIDTH, gl.num_warps())
    row = gl.program_id(0) * T.block_m + axis_index(T.block_m, 1, 3, layout)
    pair = (step * T.parts + axis_index(T.parts, 0, 3, layout)) * 64 + axis_index(64, 2, 3, layout)
    present = row < m if T.whole else (row < m) & (pair < T.k // 2)
    return gl.load(a + row.to(gl.int64) * (T.k // 2) + pair, present, 0)


@gluon_jit
def _store_slabs(slabs: "gl.shared_memory_descriptor", step: tl.constexpr, pairs: tl.tensor, T: tl.constexpr) -> None:
    ROWS: tl.constexpr = 4 * T.parts * T.block_m
    shape: tl.constexpr = [T.shared_bytes // T.a_stage_bytes, ROWS, 32]
    if _HAS_REINTERPRET:
        stages = slabs.reinterpret(gl.bfloat16, shape, slabs.layout)
    else:
        stages = slabs._reinterpret(gl.bfloat16, shape, slabs.layout)
    stages.index(step).store(round_to_slabs(pairs).reshape(ROWS, 32))


@gluon_jit
def _staged_step(
    total: tl.tensor,
    weights: Weights,
    progress: Progress,
    slabs: "gl.shared_memory_descriptor",
    a: tl.tensor,
    source: Source,
    place: Place,
    T: tl.constexpr,
    SMALL: tl.constexpr,
) -> tl.tuple:
    """Multiply one step, and meanwhile refill the rings and read the next step's weights.

    Also returns whether any of the block's next scales is too large for the SMALL decoder.
    """
    step, stage, phase = progress
    shared, part = place.shared, place.part
    WARPS: tl.constexpr = gl.num_warps()
    mma: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, T.block_m, 16])
    next_stage = 0 if stage == T.stages - 1 else stage + 1
    word_layout: tl.constexpr = weights.first_words.type.layout
    is_low = axis_index(2, 1, 3, word_layout) == 1
    low_factor = weight_factor(weights.scales >> 8 & 0xFF, SMALL)
    factor = gl.where(is_low, low_factor, weight_factor(weights.scales & 0xFF, SMALL))
    first_slab = ((step if T.fused else stage) * T.parts + part) * 4
    for i in gl.static_range(4):
        words = weights.last_words if i % 2 else weights.first_words
        values = decode_words(words, factor, i // 2, SMALL).reshape(WARPS, 8, 4, 2, 2, 2, 2)
        values = values.permute(0, 3, 1, 4, 6, 2, 5).reshape(16 * WARPS, 32)
        values = gl.convert_layout(values, gl.DotOperandLayout(0, mma, 2), assert_trivial=True)
        if i == 0 and not T.fused:
            ptx(_AWAIT_BARRIER, (shared + T.barriers + 8 * stage, phase))
        total = hopper.warpgroup_mma(values, slabs.index(first_slab + i).permute((1, 0)), total, is_async=True)
        total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(2, deps=[total]))
        if i == 0:
            _copy_weights(source, step + T.stages, stage, place, T)
            following = _read_weights((source.first_step + step + 1) * T.parts + part, next_stage, place, T)
        if i == 1:
            # Only this step's MMAs are in flight now, so the last step's slabs are free.
            large = ptx(SYNC_ANY, (following.scales & _LARGE_SCALES,))
            if not T.fused and T.stages < T.steps:
                ahead = step + T.stages - 1
                free = T.stages - 1 if stage == 0 else stage - 1
                _copy_slabs(a, ahead, free, (step > 0) & (ahead < T.steps), place, T)
    return total, following, Progress(step + 1, next_stage, phase ^ 1 if next_stage == 0 else phase), large


@gluon_jit
def _add_splits(
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    share: tl.tensor,
    m: tl.tensor,
    warp: tl.tensor,
    T: tl.constexpr,
) -> None:
    """Help to add a tile of `partials` [splits, M, N] into C. This block has just written its `share`.

    Warp w holds the same piece of the tile in every split. The last of those to arrive adds that
    piece, always in one order. Nobody waits, so the blocks need not run at the same time.
    """
    arrivals += (gl.program_id(1) * gl.num_programs(0) + gl.program_id(0)) * gl.num_warps() + warp
    if ptx(_ARRIVES_LAST, (arrivals, gl.to_tensor(T.splits - 1))) != 0:
        # A band has some rows for every warp, and few enough that its loads do not spill.
        ROWS: tl.constexpr = min(T.block_m, max(16384 // (T.block_n * triton.next_power_of_2(T.splits)), 8 * T.parts))
        layout: tl.constexpr = share.type.layout
        row, column = axis_index(ROWS, 1, 3, layout), axis_index(T.block_n, 2, 3, layout)
        for band in range(T.block_m // ROWS):
            corner, offsets, present = place_in_c(gl.program_id(0) * T.block_m + band * ROWS, row, column, m, T.n)
            total = gl.load(partials + corner + offsets, present, cache_modifier=".cg")
            for split in gl.static_range(1, T.splits):
                other = partials + (m.to(gl.int64) * T.n * split + corner)
                total += gl.load(other + offsets, present, cache_modifier=".cg")
            gl.store(out + corner + offsets, total.to(gl.bfloat16), present)


@gluon_jit(do_not_specialize=["m"])
def staged_kernel(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    m: tl.tensor,
    T: tl.constexpr,
) -> None:
    """A block holds a tile of C over one share of K. Its warps form `parts` that share that again.

    A warp holds 16 rows of B: eight from each of two strips, whose scales lie side by side.
    It copies them through a ring of its own. Lane 4 r + c decodes group c of two of the rows.
    A's slabs serve all warps of a part. They come through a ring from `round_kernel`, which
    may still be running; or, if `fused`, the block rounds its whole share of A first.
    `partials` and `arrivals` are touched only where blocks share K.
    """
    if not T.fused:  # B is read before this kernel's own wait, so no older copy of it may linger in L1.
        ptx("fence.acquire.gpu;", ())
    elif T.splits > 1:
        ptx("griddepcontrol.launch_dependents;", ())
    slab_shape: tl.constexpr = [T.shared_bytes // (64 * T.block_m), T.block_m, 32]
    slabs = gl.allocate_shared_memory(gl.bfloat16, slab_shape, gl.NVMMASharedLayout(64, 16))
    shared = ptx("mov.u32 $0, global_smem;", ())
    # The shuffle tells ptxas that `warp` is uniform.
    thread = ptx("mov.u32 $0, %tid.x;", ())
    warp = ptx("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", (thread >> 5,))
    part = (warp.to(gl.uint32) // (T.block_n // 16)).to(gl.int32) if T.parts > 1 else gl.to_tensor(0)
    place = Place(shared, thread, warp, part)

    first_step = gl.program_id(2) * T.steps
    block_column = (gl.program_id(1) * T.block_n + (thread & (2 * T.block_n - 64)) // 2).to(gl.int64)
    column, group = (thread >> 2 & 8) + (thread & 7), thread >> 3 & 3
    source = Source(
        codes + block_column * (T.k // 2) + code_offset(column, 4 * part + group, T.k),
        scales + block_column * ((T.k + 255) // 256 * 8) + scale_offset(column, group, T.k),
        gl.where(block_column < T.n, T.k // 32 - 4 * part - group, 0),
        first_step,
    )

    loaded = ()  # type: tuple
    for step in gl.static_range(T.steps if T.fused else 0):
        loaded += (_load_pairs(a, m, first_step + step, T),)
    if not T.fused or m > 0:  # Always so. The branch keeps A's loads ahead of the flood of B.
        for stage in gl.static_range(T.stages):
            _copy_weights(source, stage, stage, place, T)
    if T.fused:
        for step in gl.static_range(T.steps):
            _store_slabs(slabs, step, loaded[step], T)
        hopper.fence_async_shared()
        block_barrier()
    else:
        ptx(_INIT_BARRIER, ((thread < T.stages).to(gl.int32), shared + T.barriers + 8 * thread))
        ptx("bar.warp.sync -1; griddepcontrol.wait;", ())
        a += (gl.program_id(0).to(gl.int64) * gl.num_programs(2) * T.steps + first_step) * (T.a_stage_bytes // 2)
        for stage in gl.static_range(T.stages):
            _copy_slabs(a, stage, stage, stage < T.steps, place, T)

    weights = _read_weights(first_step * T.parts + part, 0, place, T)
    large = ptx(SYNC_ANY, (weights.scales & _LARGE_SCALES,))
    mma: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, T.block_m, 16])
    total = hopper.warpgroup_mma_init(gl.zeros([16 * gl.num_warps(), T.block_m], gl.float32, mma))
    progress = Progress(gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0))
    # The cheaper decoder serves until the block meets a large scale; the general one takes over.
    while (progress.step < T.steps) & (large == 0):
        total, weights, progress, large = _staged_step(total, weights, progress, slabs, a, source, place, T, True)
    while progress.step < T.steps:
        total, weights, progress, large = _staged_step(total, weights, progress, slabs, a, source, place, T, False)

    parts = hopper.warpgroup_mma_wait(0, deps=[total]).reshape(T.parts, T.block_n // 32, 2, 2, 8, T.block_m)
    parts = parts.permute(0, 5, 1, 3, 2, 4).reshape(T.parts, T.block_m, T.block_n)
    if T.splits == 1:
        store_parts(out, parts, m, T.n)
    else:
        share = store_parts(partials + gl.program_id(2).to(gl.int64) * m * T.n, parts, m, T.n)
        if not T.fused:  # Else no launch came first to clear `arrivals`, and the reduce kernel follows.
            _add_splits(out, partials, arrivals, share, m, warp, T)
