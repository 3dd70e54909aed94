"""A counting sort of the choices by expert, whose work grows in proportion to them.

Each of a few programs counts a share of the choices, and a second launch places them. One program alone does both in
one launch. The order within an expert varies from call to call, but a row's result does not depend on its slot.
"""

import triton
import triton.language as tl

from ..common.base import cdiv
from ..common.rows import write_rows
from .launch import read_ahead, take_turn
from .problem import Mixture
from .tiles import BLOCK, ENTRY, HEADER, RUN, expert_of

_MOST_PROGRAMS = 32


def programs_for(choices: int) -> int:
    return min(cdiv(choices, BLOCK.value), _MOST_PROGRAMS)


@triton.constexpr_function
def bins_for(experts: int) -> int:
    return 1 << max((experts - 1).bit_length(), 5)


def sort_words(mixture: Mixture, block_m: int) -> tuple[int, int, int]:
    """Those of the counts and ranks, the table and the order."""
    counters = programs_for(mixture.choices) * bins_for(mixture.experts) + mixture.choices
    order = mixture.choices + (RUN.value - 1) * min(mixture.experts, mixture.choices)
    return counters, HEADER.value + mixture.most_tiles(block_m) * ENTRY.value, order


@triton.jit
def _clear(words: tl.tensor, first: tl.tensor, end: tl.tensor, stride: tl.tensor) -> None:
    """Zero a BLOCK at every `stride`."""
    while first < end:  # Triton 3.6 cannot interpret a `range` with a run-time end.
        word = first + tl.arange(0, BLOCK)
        tl.store(words + word, 0, word < end)
        first += stride


@triton.jit
def _write_table(
    table: tl.tensor, counts: tl.tensor, places: tl.tensor, block_m: tl.tensor, most_tiles: tl.tensor
) -> None:
    tiles = (counts + block_m - 1) // block_m
    # An expert's tiles are about equally tall, in steps of eight rows.
    height = tl.minimum((counts + 8 * tiles - 1) // tl.maximum(8 * tiles, 1) * 8, block_m)
    entries = table + HEADER + (tl.cumsum(tiles, 0) - tiles) * ENTRY
    slots = tl.cumsum(counts, 0) - counts
    most, used = tl.max(tiles), tl.sum(tiles)
    tile = 0
    while tile < most:
        done = height * tile
        entry = tl.minimum(counts - done, height), tl.arange(0, counts.shape[0]), slots + done, places + done, 1
        for field in tl.static_range(ENTRY):
            tl.store(entries + tile * ENTRY + field, entry[field], tiles > tile)
        tile += 1
    _clear(table + HEADER, used * ENTRY, most_tiles * ENTRY, BLOCK)
    tl.store(table + tl.arange(0, HEADER), 0)


@triton.jit
def _in_whole_runs(counts: tl.tensor) -> tl.tensor:
    return counts + (RUN - 1) & -RUN


@triton.jit
def _first_places(counts: tl.tensor) -> tl.tensor:
    return tl.cumsum(_in_whole_runs(counts), 0) - _in_whole_runs(counts)


@triton.jit(do_not_specialize=["tokens", "choices", "programs", "block_m", "most_tiles"])
def count_kernel(
    ids: tl.tensor,
    counters: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    row_scales: tl.tensor,
    tokens: tl.tensor,
    choices: tl.tensor,
    programs: tl.tensor,
    block_m: tl.tensor,
    most_tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first `programs` count; one alone goes on to place. Any others meanwhile write `x` in the multiply's FORM."""
    take_turn(PDL)
    if tl.program_id(0) < programs:
        ours, bins = counters + tl.program_id(0) * bins_for(EXPERTS), tl.arange(0, bins_for(EXPERTS))
        first = tl.program_id(0) * BLOCK
        choice = first + tl.arange(0, BLOCK)
        expert = expert_of(ids, choice, choice < choices, EXPERTS)
        tl.store(ours + bins, 0)
        _clear(order, first, choices + (RUN - 1) * tl.minimum(choices, EXPERTS), programs * BLOCK)
        tl.debug_barrier()
        if programs == 1:
            rank = tl.atomic_add(ours + expert, 1, expert >= 0, "relaxed")
            tl.debug_barrier()
            counts = tl.load(ours + bins, volatile=True)
            places = _first_places(counts)
            _write_table(table, counts, places, block_m, most_tiles)
            tl.store(order + tl.gather(places, tl.maximum(expert, 0), 0) + rank, choice, expert >= 0)
        else:
            ranks = counters + programs * bins_for(EXPERTS)
            while first < choices:
                tl.store(ranks + choice, tl.atomic_add(ours + expert, 1, expert >= 0, "relaxed"), expert >= 0)
                first, choice = first + programs * BLOCK, choice + programs * BLOCK
                expert = expert_of(ids, choice, choice < choices, EXPERTS)
    elif rows is not None:
        row = (tl.program_id(0) - programs) * FORM.rows + tl.arange(0, FORM.rows)
        write_rows(x, rows, row_scales, row, row < tokens, FORM)


@triton.jit(do_not_specialize=["choices", "programs", "block_m", "most_tiles"])
def place_kernel(
    ids: tl.tensor,
    counters: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    choices: tl.tensor,
    programs: tl.tensor,
    block_m: tl.tensor,
    most_tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program holds every expert's count, and places a BLOCK of the choices. One more writes the table.

    `counters` holds the counts as [program][bin], and then each choice's rank among those of its program and expert.
    """
    BINS: tl.constexpr = bins_for(EXPERTS)
    bins, choice = tl.arange(0, BINS), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    read_ahead(PDL)
    expert = expert_of(ids, choice, choice < choices, EXPERTS)
    take_turn(PDL)
    rank = tl.load(counters + programs * BINS + choice, expert >= 0, 0, volatile=True)
    counts, ahead = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    first = 0
    while first < programs:
        for step in tl.static_range(8):
            offsets = (first + step) * BINS + bins  # Triton 3.9's interpreter cannot broadcast a scalar mask.
            theirs = tl.load(counters + offsets, offsets < programs * BINS, 0, volatile=True)
            counts += theirs
            ahead += tl.where(first + step < tl.program_id(0) % programs, theirs, 0)
        first += 8
    places = _first_places(counts)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        _write_table(table, counts, places, block_m, most_tiles)
    else:
        tl.store(order + tl.gather(places + ahead, tl.maximum(expert, 0), 0) + rank, choice, expert >= 0)


@triton.jit(do_not_specialize=["capacity", "block_m", "most_tiles"])
def batched_table_kernel(
    counts: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    capacity: tl.tensor,
    block_m: tl.tensor,
    most_tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The batched layout's sort. A program holds all counts, and writes one expert's order; one more, the table."""
    take_turn(PDL)
    bins, expert = tl.arange(0, bins_for(EXPERTS)), tl.program_id(0)
    counts = tl.load(counts + bins, bins < EXPERTS, 0).to(tl.int32)
    places = _first_places(counts)
    count, place = tl.sum(tl.where(bins == expert, counts, 0)), tl.sum(tl.where(bins == expert, places, 0))
    first = 0
    while first < count:
        row = first + tl.arange(0, BLOCK)
        tl.store(order + place + row, expert * capacity + tl.minimum(row, count - 1), row < _in_whole_runs(count))
        first += BLOCK
    if expert == EXPERTS:
        _write_table(table, counts, places, block_m, most_tiles)
