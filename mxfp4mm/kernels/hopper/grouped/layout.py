"""What a CTA's warps agree on: its work, its shared memory, and its barriers.

A *slab* is 64 rows of an expert's B: 32 *top* rows and their 32 *low* partners. Those are a gate's rows and the
others, or else neighbours. A *round* is a slab for each of the three multiplying warpgroups against a row tile,
and a *step* is one chunk of that. An *item* is a row tile's rounds for a *span* of slabs. The down multiply may
split K: a round then covers one *split*, and each choice has a row of results for each.

Shared memory holds a ring of items; from the address `shared`, a ring of stages; and any buffers for each warpgroup's
results. A stage holds a step: for each slab the codes as [group][row][16 bytes], swizzled so that reads miss each
other's banks, and blocks of scales as they lie in memory; then the barrier that counts its loads; then A, in blocks
of eight rows by 128 bytes with that swizzle.
"""

import dataclasses
from typing import NamedTuple

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit
from ...moe.gate import Gate
from ..common.barriers import arrive, await_phase, signal
from ..common.ptx import first_lanes, read_four_words, read_word, shared_start

TALLEST, WARPGROUPS = tl.constexpr(192), tl.constexpr(3)
MULTIPLIERS, LOADERS = tl.constexpr(128 * WARPGROUPS), tl.constexpr(32 * WARPGROUPS)  # threads

LOW_AT, GROUP_BYTES = tl.constexpr(512), tl.constexpr(1024)
SCALES_AT = tl.constexpr(4 * GROUP_BYTES)
SLAB_BYTES = tl.constexpr(SCALES_AT + 3 * 256)
LOADED_AT, ROWS_AT = tl.constexpr(WARPGROUPS * SLAB_BYTES), tl.constexpr(15 * 1024)
BUFFER_BYTES = tl.constexpr(32 * (128 + 16))

# An item has the fields of `Item`, two barriers, its first step, and three words for each row.
ITEMS, RING_AT = tl.constexpr(2), tl.constexpr(5 * 1024)
READY_AT, FREE_AT, DEPTH_AT, FIRST_STEP_AT, INDICES_AT = map(tl.constexpr, (16, 24, 32, 36, 48))
ROW_SCALES_AT, WEIGHTS_AT = tl.constexpr(INDICES_AT + 4 * TALLEST), tl.constexpr(INDICES_AT + 8 * TALLEST)
ITEM_BYTES = tl.constexpr(INDICES_AT + 12 * TALLEST)

# Named barriers, and the threads that meet at each.
OWN = tl.constexpr(1)  # one for each multiplying warpgroup alone
WANTED, WANTED_THREADS = tl.constexpr(4), tl.constexpr(LOADERS + 32)  # the loaders ask for the next item
USED, USED_THREADS = tl.constexpr(8), tl.constexpr(MULTIPLIERS + LOADERS)  # one for each stage


@dataclasses.dataclass(frozen=True)
class Budget:
    """A CTA's budget on an SM."""

    tallest: int
    ring_bytes: int
    buffers: int  # for each warpgroup's results
    registers: int  # of a multiplying thread
    other_registers: int


# By the CTAs that share an SM. With few rows a step waits on its own latencies, which a second hides.
BUDGETS = {1: Budget(TALLEST.value, 195 * 1024, 2, 160, 32), 2: Budget(48, 108 * 1024, 0, 72, 40)}


@compile_time
def shared_bytes(ring_bytes: int, buffers: int) -> int:
    return RING_AT.value + ring_bytes + WARPGROUPS.value * buffers * BUFFER_BYTES.value


@dataclasses.dataclass(frozen=True)
class Mode(Budget):
    """All that is compiled in, beside the types."""

    e4m3: bool
    fp16: bool  # is the type of the 16-bit arithmetic
    format: str
    layout: str
    gate: Gate | None
    is_gated: bool
    interleaved: bool  # A low row follows its top row, or else lies in the second half of B.
    gathers: bool  # its rows of A, or else a tile's lie together
    is_rounded: bool  # The gated rows are, by a launch between the multiplies.
    stage_bytes: int
    stages: int
    by_height: bool  # Each height has its own loop, or else all share one.


class Sizes(NamedTuple):
    n: tl.tensor
    k: tl.tensor
    width: tl.tensor
    out_width: tl.tensor
    top_k: tl.tensor
    most_tiles: tl.tensor
    slabs: tl.tensor  # of a row tile; the last may only write padding
    span: tl.tensor  # slabs of an item
    splits: tl.tensor
    handed: tl.tensor  # row tiles


class Item(NamedTuple):
    rows: tl.tensor  # none, once the work has run out
    expert: tl.tensor
    first_slot: tl.tensor
    first_slab: tl.tensor
    end_slab: tl.tensor
    depth: tl.tensor  # its values of K
    at: tl.tensor


class Ring(NamedTuple):
    at: tl.tensor  # the stage's address
    used: tl.tensor  # its named barrier
    parity: tl.tensor  # of the lap


@gluon_jit
def first_stage(shared: tl.tensor) -> Ring:
    return Ring(shared, gl.to_tensor(USED), gl.to_tensor(0))


@gluon_jit
def advance(ring: Ring, shared: tl.tensor, M: tl.constexpr) -> Ring:
    at, used, parity = ring.at + M.stage_bytes, ring.used + 1, ring.parity
    if used == USED + M.stages:
        at, used, parity = shared, gl.to_tensor(USED), parity ^ 1
    return Ring(at, used, parity)


@gluon_jit
def await_stage(ring: Ring) -> None:
    """As in CUTLASS, the barrier that counts the copies is all that the MMAs need to see them."""
    await_phase(ring.at + LOADED_AT, ring.parity)


@gluon_jit
def free_stage(ring: Ring) -> None:
    signal(ring.used, USED_THREADS)


@gluon_jit
def item_at(turn: tl.tensor) -> tl.tensor:
    return shared_start() + turn % ITEMS * ITEM_BYTES  # Reading it again saves a register.


@gluon_jit
def await_item(turn: tl.tensor, sizes: Sizes, M: tl.constexpr) -> Item:
    """`turn` counts the CTA's items."""
    at = item_at(turn)
    await_phase(at + READY_AT, turn // ITEMS)
    rows, expert, first_slot, first_slab = read_four_words(at)
    first_slab, end_slab = first_lanes(first_slab), first_lanes(gl.minimum(first_slab + sizes.span, sizes.slabs))
    depth = first_lanes(read_word(at + DEPTH_AT)) if M.gate is None else sizes.k
    return Item(first_lanes(rows), first_lanes(expert), first_lanes(first_slot), first_slab, end_slab, depth, at)


@gluon_jit
def first_step(item: Item, M: tl.constexpr) -> tl.tensor:
    return read_word(item.at + FIRST_STEP_AT) if M.gate is None else gl.to_tensor(0)


@gluon_jit
def free_item(item: Item) -> None:
    arrive(item.at + FREE_AT)


@gluon_jit
def steps_of(depth: tl.tensor) -> tl.tensor:
    """Those of a round. Every warp must count alike, or the ring would stall."""
    return (depth + 127) >> 7


@gluon_jit
def a_pitch(sizes: Sizes, M: tl.constexpr) -> tl.tensor:
    """The bytes of a row of A."""
    return 128 * steps_of(sizes.k) if M.e4m3 else 2 * sizes.k


@gluon_jit
def slab_of(item: Item, first: tl.tensor, warpgroup: tl.tensor, sizes: Sizes) -> tl.tensor:
    """In the round that begins with the `first`. A warpgroup that a narrow item leaves idle gets one past the last."""
    return gl.where(first + warpgroup < item.end_slab, first + warpgroup, sizes.slabs)


@gluon_jit
def b_row(slab: tl.tensor, row: tl.tensor, is_low: tl.tensor, sizes: Sizes, M: tl.constexpr) -> tl.tensor:
    """The expert's row that is a slab's top or low `row`."""
    return 64 * slab + 2 * row + is_low if M.interleaved else 32 * slab + row + (sizes.width >> 1) * is_low


@gluon_jit
def codes_at(row: tl.tensor, is_low: tl.tensor, M: tl.constexpr) -> tl.tensor:
    """Where in its group a top or low `row` lies, before the `group_swizzle`.

    A line of memory must land in one line here, under one XOR. Otherwise its copy asks L2 for it in pieces.
    """
    return 32 * row + 16 * ((is_low ^ row >> 2) & 1) if M.interleaved else LOW_AT * is_low + 16 * row


@gluon_jit
def group_swizzle(group: tl.tensor, M: tl.constexpr) -> tl.tensor:
    """With e4m3, neighbouring lanes read four groups at once."""
    return 0 if not M.e4m3 else 16 * (group & 1) + 32 * (group & 2) if M.interleaved else 32 * group


@gluon_jit
def scale_blocks(slab: tl.tensor, sizes: Sizes, M: tl.constexpr) -> tl.tuple:
    """A *scale block* is 32 rows' scales. A stage has the first of these, then the second and perhaps the next."""
    first = b_row(slab, 0, 0, sizes, M) >> 5
    return first, gl.maximum(b_row(slab, 0, 1, sizes, M) >> 5, first + 1)
