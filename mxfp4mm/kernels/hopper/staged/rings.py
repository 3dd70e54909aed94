"""The staged kernel's two rings in shared memory: one for B, and one for A's atoms.

Repacked codes need no atoms. A's stage then holds boxes, as [slice][half of its chunk][row][128 bytes].
The copy engine takes three times as long for a row past M as for a real one, so a short tile's boxes overlap instead.

The copies are PTX on plain addresses, because Gluon would put barriers between its own.
"""

import dataclasses
from typing import NamedTuple

import triton.language as tl

from ...common.base import gl, gluon_jit
from ...common.scales import block_of
from ..common.barriers import await_phase, await_signals
from ..common.copies import await_copies
from ..common.ptx import block_barrier, hopper, ptx, read_four_words, read_matrices, read_two_floats, read_word
from ..common.tma import copy_box, with_map


@dataclasses.dataclass(frozen=True)
class Tiling:
    """All that is compiled into `staged_kernel`, beside the types. Shared memory holds A, then B, then barriers."""

    bits: int
    fp16: bool
    format: str
    layout: str
    block_m: int
    block_n: int
    slices: int  # sets of warps that share K inside a CTA; a step is one chunk for each
    stages: int
    whole: bool  # no tile reaches past N or K
    box_rows: int
    copiers: int  # warps that copy a step of A: one for each box, or one for all atoms
    a_stage_bytes: int
    b_stage_bytes: int
    spare_stage: int  # where A's ring ends; only 8 bits have a stage there
    b_ring: int
    barriers: int
    shared_bytes: int

    @property
    def warps(self) -> int:
        return self.slices * self.block_n // 16

    @property
    def waits(self) -> bool:
        """For each batch of MMAs, since there are no registers to decode the next meanwhile."""
        return bool(self.warps == 12 and self.block_m > 128)

    @property
    def repacked(self) -> bool:
        return bool(self.layout == "repacked")


class Place(NamedTuple):
    """Where a thread stands in its CTA. These scalars differ between threads."""

    shared: tl.tensor  # the address of the CTA's shared memory
    thread: tl.tensor
    k_slice: tl.tensor


class Source(NamedTuple):
    """Where a thread copies its CTA's work tile from."""

    a: tl.tuple  # the address of its first atom, or the column, row and place in a stage of its warp's first box
    top_codes: tl.tensor
    low_codes: tl.tensor
    scales: tl.tensor  # from the start of K
    first_chunk: tl.tensor
    filled_steps: tl.tensor  # The steps from here on lie past K, or all do for a row past N.
    steps: tl.tensor
    atom_steps: tl.tensor  # `steps` in a warp that copies A, and else none


class Weights(NamedTuple):
    """A lane's group of one row of B."""

    words: tl.tuple
    scale: tl.tensor  # in NVFP4, those of its halves, in bytes 0 and 2


THREAD_WEIGHT_BYTES = 2 * 16 + 4  # a step's group of two rows, and the word that holds their scales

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
_COPY_ATOMS = tl.constexpr("""{
    .reg .pred wanted;
    .reg .b64 source;
    setp.lt.s32 wanted, $1, $2;
    @!wanted bra.uni done;
    elect.sync _|wanted, -1;
    mad.wide.u32 source, $1, $6, $5;
    @wanted mbarrier.arrive.expect_tx.shared.b64 _, [$3], $6;
    @wanted cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$4], [source], $6, [$3];
    done:
}""")

_COPY_BOX = tl.constexpr(f"""{{
    .reg .pred wanted;
    setp.lt.s32 wanted, $1, $2;
    @!wanted bra.uni done;
    elect.sync _|wanted, -1;
    @!wanted bra done;
    mbarrier.arrive.expect_tx.shared.b64 _, [$3], $7;
    {copy_box("$4", "$5", "$6", "$3")}
    done:
}}""")


@gluon_jit
def meet_warps(T: tl.constexpr) -> None:
    """Those that multiply. Under racecheck, a barrier without a count may wait for warps that have exited."""
    await_signals(0, 32 * T.warps)


@gluon_jit
def _own_slot(ring: tl.tensor, thread: tl.tensor) -> tl.tensor:
    """Where a thread's copy of its top row goes. Swizzled, so that the reads miss each other."""
    return ring + (thread ^ (thread >> 2 & 6)) * 16


@gluon_jit
def copy_weights(source: Source, first: tl.tensor, stage: tl.tensor, place: Place, T: tl.constexpr) -> None:
    """Start copying this thread's group of two rows of B, for step `first + stage`."""
    shared, thread = place.shared, place.thread
    THREADS: tl.constexpr = 32 * T.warps
    ring = shared + T.b_ring + stage * T.b_stage_bytes
    slot = _own_slot(ring, thread)
    size = 16 if T.whole else gl.where(first + stage < source.filled_steps, 16, 0)
    at = gl.cast(first, gl.uint32).to(gl.int64) * (1024 * T.slices) + stage * (1024 * T.slices)
    scales_at = block_of((source.first_chunk + (first + stage) * T.slices).to(gl.uint32), T.format).to(gl.int64) * 256
    operands = (
        gl.cast(first + stage < source.steps, gl.int32), gl.cast(size, gl.int32),
        slot, slot + 16 * THREADS, ring + 32 * THREADS + 4 * thread,
        source.top_codes + at, source.low_codes + at, source.scales + scales_at,
    )  # fmt: skip
    ptx(_COPY_WEIGHTS, operands)


@gluon_jit
def _read_repacked(ring: tl.tensor, chunk: tl.tensor, thread: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """The words and the scales that `decode_half` wants."""
    THREADS: tl.constexpr = 32 * T.warps
    slot, words, scales = _own_slot(ring, thread), (), ()  # type: tl.tensor, tuple, tuple
    top, low = read_matrices(slot), read_matrices(slot + 16 * THREADS)
    for group in gl.static_range(4):
        words += (top[group], low[group])
    at = ring + 32 * THREADS + 4 * (thread & -32) + (thread & 28)
    at += (thread & 1) * 32 + (thread & 2) if T.format == "nvfp4" else (thread & 3) * 32 + (chunk & 1) * 2
    for i in gl.static_range(4 if T.format == "nvfp4" else 2):
        scales += (ptx("ld.shared.u8 $0, [$1];", (at + (i % 2 + i // 2 * 64),)),)
    return words, scales


@gluon_jit
def read_weights(source: Source, step: tl.tensor, stage: tl.tensor, place: Place, T: tl.constexpr) -> tl.tuple:
    """Wait for a stage of this warp's ring, and read this lane's top and low row, or what is repacked."""
    shared, thread = place.shared, place.thread
    THREADS: tl.constexpr = 32 * T.warps
    ring = shared + T.b_ring + stage * T.b_stage_bytes
    copier = (thread & -32) + (thread & 3) * 8 + (thread >> 2 & 7)
    await_copies(T.stages - 1)
    scales, slot = ring + 32 * THREADS + 4 * copier, ring + (copier ^ (thread & 3) * 2) * 16
    if T.repacked:
        rows = _read_repacked(ring, source.first_chunk + step * T.slices, thread, T)
    elif T.format == "nvfp4":
        top = Weights(read_four_words(slot), read_word(scales))
        rows = top, Weights(read_four_words(slot + 16 * THREADS), top.scale >> 8)
    else:
        scales += (source.first_chunk + step * T.slices & 1) * 2
        top = Weights(read_four_words(slot), ptx("ld.shared.u8 $0, [$1];", (scales,)))
        rows = top, Weights(read_four_words(slot + 16 * THREADS), ptx("ld.shared.u8 $0, [$1 + 1];", (scales,)))
    return rows


@gluon_jit
def copy_atoms(source: Source, step: tl.tensor, stage: tl.tensor, place: Place, T: tl.constexpr) -> None:
    """One thread of each copier starts on a step of A. The stage's barrier counts the bytes."""
    to, barrier = place.shared + stage * T.a_stage_bytes, place.shared + T.barriers + 8 * stage
    operands = gl.to_tensor(step), source.atom_steps, barrier
    if T.repacked:
        box = to + source.a[2], source.a[0] + step * (128 * T.slices), source.a[1], gl.to_tensor(128 * T.box_rows)
        ptx(with_map("staged_kernel", _COPY_BOX), operands + box)
    else:
        ptx(_COPY_ATOMS, operands + (to, source.a[0], gl.to_tensor(T.a_stage_bytes)))


@gluon_jit
def copy_token_scales(token_scales: tl.tensor, place: Place, T: tl.constexpr) -> None:
    """They arrive with the first stage of B, and wait in A's spare stage, which only the general decoder writes."""
    for first in gl.static_range(0, T.block_m, 32 * T.warps):
        row = first + place.thread
        if row < T.block_m:
            to = place.shared + T.spare_stage + 4 * row
            ptx("cp.async.ca.shared.global [$1], [$2], 4;", (to, token_scales + row))


@gluon_jit
def read_token_scales(first: tl.tensor, place: Place, T: tl.constexpr) -> tl.tuple:
    """Those of this lane's two rows among the eight from `first`."""
    return read_two_floats(place.shared + T.spare_stage + 8 * (place.thread & 3) + 4 * first)


@gluon_jit
def fill_rings(source: Source, place: Place, T: tl.constexpr) -> None:
    """Each step refills the atoms of the stage before its own, the first step too."""
    for stage in gl.static_range(T.stages - 1):
        copy_atoms(source, stage, stage, place, T)
    for stage in gl.static_range(T.stages):
        copy_weights(source, 0, stage, place, T)


@gluon_jit
def init_atom_barriers(place: Place, T: tl.constexpr) -> None:
    """This also claims the CTA's shared memory, which Gluon would drop if only PTX used it."""
    memory = gl.allocate_shared_memory(gl.int64, [T.shared_bytes // 8, 1], hopper.mbarrier.MBarrierLayout())
    hopper.mbarrier.init(memory.index(T.barriers // 8), T.copiers)
    if place.thread < T.stages - 1:  # Gluon would put a barrier between each two.
        barrier = place.shared + T.barriers + 8 + 8 * place.thread
        ptx("mbarrier.init.shared.b64 [$1], $2;", (barrier, gl.to_tensor(T.copiers)))
    hopper.fence_async_shared()
    block_barrier()


@gluon_jit
def await_atoms(stage: tl.tensor, lap: tl.tensor, place: Place, T: tl.constexpr) -> None:
    """`lap` counts the times that the stage has been filled before."""
    await_phase(place.shared + T.barriers + 8 * stage, lap)
