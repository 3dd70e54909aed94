"""The staged kernel's two rings in shared memory: one for B, and one for A's slabs.

The copies are PTX on plain addresses, because Gluon would put barriers between its own.
"""

import dataclasses
from typing import NamedTuple

import triton.language as tl

from ...base import compile_time, gl, gluon_jit
from ...problem import Layer
from ..common.barriers import await_phase, init_barrier
from ..common.ptx import ptx, read_four_words


@dataclasses.dataclass(frozen=True)
class Tiling(Layer):
    """The sizes that `staged_kernel` works with. Shared memory holds A, then B, then barriers."""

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
    blank: tl.tensor  # 1 in the same byte, for a group whose codes and scale are all zero bits, as padding's are


THREAD_WEIGHT_BYTES = tl.constexpr(2 * 16 + 4)  # a step's group of two rows, and the word that holds their scales

_COPY_WEIGHTS = tl.constexpr("""{
    .reg .pred wanted;
    .reg .b32 scale_size;
    setp.ne.b32 wanted, $1, 0;
    shr.u32 scale_size, $2, 2;
    bar.warp.sync -1; // Other lanes have read what this one overwrites.
    @wanted cp.async.cg.shared.global [$3], [$6], 16, $2;
    @wanted cp.async.cg.shared.global [$4], [$7], 16, $2;
    @wanted cp.async.ca.shared.global [$5], [$8], 4, scale_size;
    cp.async.commit_group;
}""")
_PREFETCH_WEIGHTS = tl.constexpr("""{
    .reg .pred wanted;
    setp.ne.b32 wanted, $1, 0;
    @wanted prefetch.global.L2 [$2];
    @wanted prefetch.global.L2 [$3];
    @wanted prefetch.global.L2 [$4];
}""")
_COPY_SLABS = tl.constexpr("""{
    .reg .pred leader;
    elect.sync _|leader, -1;
    setp.ne.and.b32 leader, $1, 0, leader;
    @leader mbarrier.arrive.expect_tx.shared.b64 _, [$3], $5;
    @leader cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$2], [$4], $5, [$3];
}""")


@gluon_jit
def _own_share(source: Source, step: tl.tensor, place: Place, T: tl.constexpr) -> tl.tuple:
    """Of a step of B, this thread has one group of two rows: its size, its two addresses, and that of its scales."""
    chunk = (source.first_step + step) * T.parts
    size = 16 if T.whole else gl.where(source.groups_left > 4 * chunk, 16, 0)
    codes = source.codes + chunk * 1024
    return gl.cast(size, gl.int32), codes, codes + 8 * T.k, source.scales + ((chunk + place.part) >> 1) * 256


@gluon_jit
def prefetch_weights(source: Source, step: tl.tensor, place: Place, T: tl.constexpr) -> None:
    ptx(_PREFETCH_WEIGHTS, _own_share(source, step, place, T))


@gluon_jit
def copy_weights(source: Source, step: tl.tensor, stage: tl.tensor, place: Place, T: tl.constexpr) -> None:
    """Start copying this thread's share of a step of B."""
    shared, thread = place.shared, place.thread
    THREADS: tl.constexpr = T.b_stage_bytes // THREAD_WEIGHT_BYTES
    ring = shared + T.b_ring + stage * T.b_stage_bytes
    slot = ring + (thread ^ (thread >> 2 & 6)) * 16  # Swizzled, so that the reads miss each other.
    size, top, low, scales = _own_share(source, step, place, T)
    operands = (
        gl.cast(step < T.steps, gl.int32), size,
        slot, slot + 16 * THREADS, ring + 32 * THREADS + 4 * thread,
        top, low, scales,
    )  # fmt: skip
    ptx(_COPY_WEIGHTS, operands)


@compile_time
def _await_copies(pending: int) -> str:
    return f"cp.async.wait_group {pending}; bar.warp.sync -1;"


@gluon_jit
def read_weights(chunk: tl.tensor, stage: tl.tensor, place: Place, T: tl.constexpr) -> Weights:
    """Wait for a stage of this warp's ring, and read it."""
    shared, thread = place.shared, place.thread
    THREADS: tl.constexpr = T.b_stage_bytes // THREAD_WEIGHT_BYTES
    ring = shared + T.b_ring + stage * T.b_stage_bytes
    copier = (thread & -32) + (thread & 3) * 8 + (thread >> 2 & 7)
    ptx(_await_copies(T.stages - 1), ())
    scale_bytes = ptx("ld.shared.b32 $0, [$1];", (ring + 32 * THREADS + 4 * copier,)) >> (chunk & 1) * 16
    slot = ring + (copier ^ (thread & 3) * 2) * 16
    top, low = read_four_words(slot), read_four_words(slot + 16 * THREADS)
    own = gl.zeros([THREADS], gl.int32, gl.BlockedLayout([1], [32], [THREADS // 32], [0]))
    return Weights(
        gl.join(gl.join(own + top[0], own + low[0]), gl.join(own + top[1], own + low[1])),
        gl.join(gl.join(own + top[2], own + low[2]), gl.join(own + top[3], own + low[3])),
        scale_bytes,
        (top[0] | top[1] | top[2] | top[3] | scale_bytes & 0xFF == 0).to(gl.int32)
        | (low[0] | low[1] | low[2] | low[3] | scale_bytes & 0xFF00 == 0).to(gl.int32) << 8,
    )


@gluon_jit
def copy_slabs(
    a: tl.tensor, step: tl.tensor, stage: tl.tensor, wanted: tl.tensor, place: Place, T: tl.constexpr
) -> None:
    """One thread starts copying a step of slabs, from the bytes `a`. The stage's barrier counts the bytes."""
    shared, warp = place.shared, place.warp
    operands = (
        ((warp == 0) & wanted).to(gl.int32),
        shared + stage * T.a_stage_bytes,
        shared + T.barriers + 8 * stage,
        a + step * T.a_stage_bytes,
        gl.to_tensor(T.a_stage_bytes),
    )
    ptx(_COPY_SLABS, operands)


@gluon_jit
def init_slab_barriers(place: Place, T: tl.constexpr) -> None:
    init_barrier(place.shared + T.barriers + 8 * place.thread, 1, place.thread < T.stages)


@gluon_jit
def await_slabs(stage: tl.tensor, lap: tl.tensor, place: Place, T: tl.constexpr) -> None:
    """`lap` counts the times that the stage has been filled before."""
    await_phase(place.shared + T.barriers + 8 * stage, lap)
