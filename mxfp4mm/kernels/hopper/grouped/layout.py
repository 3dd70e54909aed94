"""What a CTA's warps agree on: its work, its shared memory, and its barriers.

A *slab* is 64 rows of an expert's B: 32 *top* rows and their 32 *low* partners. Those are a gate's rows and the
others, or else neighbours. A *round* is a slab for each of the three multiplying warpgroups against a row tile,
and a *step* is one chunk of that. An *item* is a row tile's rounds for a *span* of slabs.

Shared memory holds a ring of items; from the address `shared`, a ring of stages; and any buffers for each warpgroup's
results. A stage holds a step: the slabs' scales, the barrier that counts its loads, A, and the slabs' codes.
A is rows of 128 bytes, twice over with 16 bits. Codes and scales come in *blocks* of 32 rows, as they lie in memory.
A slab has two, or three if its low rows start inside one. A and the codes have the 128-byte swizzle.
"""

import dataclasses
from typing import NamedTuple

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit
from ...moe.gate import Gate
from ..common.barriers import arrive, await_phase, signal
from ..common.ptx import first_lanes, ptx, read_four_words, shared_start

TALLEST, WARPGROUPS = tl.constexpr(192), tl.constexpr(3)
MULTIPLIERS, LOADERS = tl.constexpr(128 * WARPGROUPS), tl.constexpr(32 * WARPGROUPS)  # threads

BLOCK_BYTES, SLAB_SCALES_BYTES = tl.constexpr(32 * 64), tl.constexpr(3 * 256)
LOADED_AT, ROWS_AT = tl.constexpr(WARPGROUPS * SLAB_SCALES_BYTES), tl.constexpr(3 * 1024)
BUFFER_BYTES = tl.constexpr(32 * (128 + 16))

# An item has the fields of `Item`, two barriers, its tile's number, and three words for each row.
ITEMS, RING_AT = tl.constexpr(2), tl.constexpr(5 * 1024)
READY_AT, FREE_AT, TILE_AT, INDICES_AT = tl.constexpr(16), tl.constexpr(24), tl.constexpr(32), tl.constexpr(48)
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
    repacked: bool
    gate: Gate | None
    is_gated: bool
    interleaved: bool  # A low row follows its top row, or else lies in the second half of B.
    reorders: bool  # its results, for the down multiply's decoder
    by_height: bool  # Each height has its own loop, or else all share one.
    blocks: int  # of a slab
    box_rows: int  # of A's descriptor; none if its rows are gathered
    codes_at: int  # in a stage
    stage_bytes: int
    stages: int


class Sizes(NamedTuple):
    n: tl.tensor
    k: tl.tensor
    width: tl.tensor
    out_width: tl.tensor
    top_k: tl.tensor
    most_tiles: tl.tensor
    slabs: tl.tensor  # of a row tile; the last may only write padding
    span: tl.tensor  # slabs of an item
    handed: tl.tensor  # row tiles


class Item(NamedTuple):
    rows: tl.tensor  # none, once the work has run out
    expert: tl.tensor
    first_slot: tl.tensor
    first_slab: tl.tensor
    end_slab: tl.tensor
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
def await_item(turn: tl.tensor, sizes: Sizes) -> Item:
    """`turn` counts the CTA's items."""
    at = item_at(turn)
    await_phase(at + READY_AT, turn // ITEMS)
    rows, expert, first_slot, first_slab = read_four_words(at)
    first_slab, end_slab = first_lanes(first_slab), first_lanes(gl.minimum(first_slab + sizes.span, sizes.slabs))
    return Item(first_lanes(rows), first_lanes(expert), first_lanes(first_slot), first_slab, end_slab, at)


@gluon_jit
def free_item(item: Item) -> None:
    arrive(item.at + FREE_AT)


@gluon_jit
def steps_of(sizes: Sizes) -> tl.tensor:
    """Those of a round. Every warp must count alike, or the ring would stall."""
    return (sizes.k + 127) >> 7


@gluon_jit
def slab_of(item: Item, first: tl.tensor, warpgroup: tl.tensor, sizes: Sizes) -> tl.tensor:
    """In the round that begins with the `first`. A warpgroup that a narrow item leaves idle gets one past the last."""
    return gl.where(first + warpgroup < item.end_slab, first + warpgroup, sizes.slabs)


@gluon_jit
def b_row(slab: tl.tensor, row: tl.tensor, is_low: tl.tensor, sizes: Sizes, M: tl.constexpr) -> tl.tensor:
    """The expert's row that is a slab's top or low `row`."""
    return 64 * slab + 2 * row + is_low if M.interleaved else 32 * slab + row + (sizes.width >> 1) * is_low


@gluon_jit
def own_row(thread: tl.tensor, M: tl.constexpr) -> tl.tensor:
    """The top and low row that a multiplying `thread` holds. Those of neighbours must miss each other's banks."""
    row = thread >> 2 & 31
    return (row & 24) + (row >> 1 & 3) + 4 * (row & 1) if M.e4m3 and M.interleaved else row


@gluon_jit
def row_in_blocks(row: tl.tensor, is_low: tl.tensor, sizes: Sizes, M: tl.constexpr) -> tl.tensor:
    """Which of the rows of a slab's blocks is its top or low `row`."""
    return 2 * row + is_low if M.interleaved else row + is_low * (32 + (sizes.width >> 1 & 31 if M.blocks > 2 else 0))


@gluon_jit
def slab_at(warpgroup: tl.tensor, M: tl.constexpr) -> tl.tensor:
    return M.codes_at + warpgroup * (M.blocks * BLOCK_BYTES)


@gluon_jit
def code_place(row: tl.tensor, group: tl.tensor) -> tl.tensor:
    """Where a group of a `row_in_blocks` lies in its slab."""
    line = 2 * group + (row >> 3 & 1)
    return 1024 * (row >> 4) + 128 * line + 16 * (row & 7 ^ line)


@gluon_jit
def write_word(at: tl.tensor, word: tl.tensor) -> None:
    ptx("st.shared.b32 [$1], $2;", (at, word.to(gl.int32, bitcast=True)))
