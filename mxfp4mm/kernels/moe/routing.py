"""The steps around the experts' two multiplies, in plain Triton: sort the tokens, gate, and combine.

A *choice* is one of a token's experts. The choices of each expert fill tiles of TILE_ROWS rows,
in their own order, and the tiles follow each other by expert. A *slot* is a row of that.
With EARLY, a kernel was launched before the one ahead of it ended.
"""

import triton
import triton.language as tl

from ..base import narrow
from ..rounding import widen
from ..tiles import rows_in_use


@triton.jit
def _take_turn(EARLY: tl.constexpr) -> None:
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def _load_ids(ids: tl.tensor, choice: tl.tensor, choices: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """-1 for an id that names no expert."""
    expert = tl.load(ids + choice, choice < choices, 0).to(tl.int64)
    return tl.where((choice < choices) & (expert >= 0) & (expert < EXPERTS), expert, -1).to(tl.int32)


@triton.jit(do_not_specialize=["choices"])
def sort_kernel(
    x: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    choices: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    K: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program reads all ids to find its tile's tokens, and copies some columns of theirs from `x` to `rows`.

    The programs of a tile all write the same: its entry of `table`, its choices' `slots`, and its slots' `tokens`.
    """
    _take_turn(EARLY)
    BINS: tl.constexpr = triton.next_power_of_2(max(EXPERTS, 64))
    tile, counts = tl.program_id(0), tl.zeros((BINS,), tl.int32)
    first = 0
    while first < choices:  # Triton 3.6 cannot interpret a `range` with a run-time end.
        experts = _load_ids(ids, first + tl.arange(0, BLOCK), choices, EXPERTS)
        counts += tl.histogram(tl.maximum(experts, 0), BINS, experts >= 0)
        first += BLOCK
    tiles = (counts + TILE_ROWS - 1) // TILE_ROWS
    ends = tl.cumsum(tiles, 0)
    is_ours = (ends - tiles <= tile) & (tile < ends)
    skipped = (tile - (ends - tiles)) * TILE_ROWS
    # One sum gathers three numbers, since only one bin is ours.
    packed = skipped.to(tl.int64) << 32 | tl.arange(0, BINS) << 9 | tl.minimum(counts - skipped, TILE_ROWS)
    packed = tl.sum(tl.where(is_ours, packed, 0))
    row, expert, used = -(packed >> 32).to(tl.int32), packed.to(tl.int32) >> 9, packed.to(tl.int32) & 511
    tl.store(table + 2 * tile + tl.arange(0, 2), tl.where(tl.arange(0, 2) == 0, used, expert))
    if used == 0:
        return

    first = 0
    while first < choices:
        choice = first + tl.arange(0, BLOCK)
        chosen = (_load_ids(ids, choice, choices, EXPERTS) == expert).to(tl.int32)
        place = row + tl.cumsum(chosen, 0) - 1
        ours = (chosen == 1) & (place >= 0) & (place < TILE_ROWS)
        tl.store(slots + choice, tile * TILE_ROWS + place, ours)
        tl.store(tokens + tile * TILE_ROWS + place, choice // TOP_K, ours)
        row += tl.sum(chosen)
        first += BLOCK
    tl.debug_barrier()

    slot, in_use = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None], tl.arange(0, TILE_ROWS)[:, None] < used
    token = tl.load(tokens + slot, in_use, 0).to(tl.int64)
    first = tl.program_id(1) * COLUMNS
    while first < K:
        k = first + tl.arange(0, COLUMNS)[None, :]
        tl.store(rows + slot.to(tl.int64) * K + k, tl.load(x + token * K + k, in_use & (k < K)), in_use & (k < K))
        first += tl.num_programs(1) * COLUMNS


@triton.jit
def gate_kernel(
    gate_up: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CLAMPED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program holds some columns of a tile: [slot, 2 WIDTH] goes to [slot, PADDED], with zeros as padding."""
    _take_turn(EARLY)
    used = rows_in_use(table, 0, tl.program_id(0), TILE_ROWS)
    if used == 0:
        return
    row, first = tl.arange(0, TILE_ROWS)[:, None], tl.program_id(1) * COLUMNS
    slot, column = (tl.program_id(0) * TILE_ROWS + row).to(tl.int64), first + tl.arange(0, COLUMNS)[None, :]
    gate_up += slot * (2 * WIDTH)
    if CLAMPED:
        both = 2 * first + tl.arange(0, 2 * COLUMNS)[None, :]
        values = widen(tl.load(gate_up + both, (row < used) & (both < 2 * WIDTH), 0))
        gate, up = tl.split(tl.reshape(values, (TILE_ROWS, COLUMNS, 2)))
        gate = tl.where(gate > LIMIT, LIMIT, gate)  # NaN stays.
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        gated = (up + 1) * gate * tl.sigmoid(ALPHA * gate)
    else:
        gate = widen(tl.load(gate_up + column, (row < used) & (column < WIDTH), 0))
        gated = gate * tl.sigmoid(gate) * widen(tl.load(gate_up + WIDTH + column, (row < used) & (column < WIDTH), 0))
    tl.store(out + slot * PADDED + column, narrow(gated, out.dtype.element_ty), (row < used) & (column < PADDED))


@triton.jit
def combine_kernel(
    rows: tl.tensor,
    ids: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program holds some columns of a token, and adds its choices' `rows` in one order."""
    _take_turn(EARLY)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    choice = token * TOP_K + tl.arange(0, triton.next_power_of_2(TOP_K))[:, None]
    exists = _load_ids(ids, choice, (token + 1) * TOP_K, EXPERTS) >= 0
    slot, weight = tl.load(slots + choice, exists, 0).to(tl.int64), widen(tl.load(weights + choice, exists, 0))
    total = tl.sum(weight * widen(tl.load(rows + slot * WIDTH + column, exists & (column < WIDTH), 0)), 0)
    tl.store(out + token * WIDTH + column, narrow(total, out.dtype.element_ty), column < WIDTH)
