"""The launches around the multiplies, each built once for a `Mixture`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..common.base import INTERPRETED, cdiv
from ..common.problem import as_constants
from ..common.rows import Form
from . import sort, steps
from .launch import Start, launcher
from .problem import Batch, Mixture
from .scratch import Rows, Scratch
from .tiles import BLOCK

Routes = tuple[Tensor | None, Tensor | None, Tensor | None]  # the multiplies' ids, table and order
# Of results, on Hopper. Fewer cost little to write back, and more have mostly left L2 before they are added.
_DISCARDED_BYTES = range(6 * 10**6, 40 * 10**6)
# Those of a program. With fewer, more programs wait for the up multiply, and keep the down multiply off their SMs.
_ROUNDED_VALUES = 16384


def programs_per_tile(mixture: Mixture, block_m: int, rows: int) -> int:
    """So many share a row tile, if each takes so many `rows` of an expert that is twice as busy as the mean."""
    return cdiv(min(block_m, 2 * cdiv(mixture.likely_choices, mixture.experts)), rows)


def rounding_gated(mixture: Mixture, form: Form | None, block_m: int, handed: int, pdl: bool) -> Callable[..., Rows]:
    """It takes the gated rows, with their ids and table."""
    if form is None:
        return lambda _, gated, *__: (gated, None)
    turns = programs_per_tile(mixture, block_m, _ROUNDED_VALUES // form.block)
    most_tiles = mixture.most_tiles(block_m)
    programs = turns * min(mixture.experts + 2 * mixture.likely_choices // block_m, most_tiles)
    sizes, constants = (turns, most_tiles, handed), (mixture.experts, as_constants(form))
    types = (mixture.dtype, *mixture.route_types(block_m)[:2], *form.types(mixture.dtype))
    start = launcher(steps.gated_rows_kernel, programs, types, sizes, constants, pdl, 4)

    def run(scratch: Scratch, gated: Tensor, ids: Tensor | None, table: Tensor | None) -> Rows:
        rows = scratch.rows(mixture.choices, form, mixture.dtype)
        start(gated, ids, table, *rows)
        return rows

    return run


def _rounding_tokens(mixture: Mixture, form: Form, pdl: bool) -> Callable[[Scratch, Batch], Rows]:
    m = mixture
    experts, capacity = (m.experts, m.capacity) if m.capacity else (1, m.tokens)
    turns = cdiv(cdiv(2 * m.likely_choices, m.experts) if m.capacity else m.tokens, form.rows)
    x_types = (torch.float8_e4m3fn, torch.float32) if m.is_fp8 else (m.dtype, None)
    types = (*x_types, m.id_type if m.capacity else None, *form.types(m.dtype), 0, 0, 0)
    start = launcher(steps.token_rows_kernel, experts * turns, types, (capacity, turns), (as_constants(form),), pdl, 8)

    def run(scratch: Scratch, batch: Batch) -> Rows:
        rows = scratch.rows(m.x_rows, form, m.dtype)
        strides = (0, 0, 0) if batch.x_scales is None else (0, *batch.x_scales.stride())[-3:]
        start(batch.x, batch.x_scales, batch.ids if m.capacity else None, *rows, *strides)
        return rows

    return run


def _counting_sort(mixture: Mixture, form: Form | None, block_m: int, pdl: bool) -> Callable[..., tuple[Rows, Routes]]:
    programs, words = sort.programs_for(mixture.choices), sort.sort_words(mixture, block_m)
    types = (mixture.id_type, *[torch.int32] * 3)
    sizes = (mixture.choices, programs, block_m, mixture.most_tiles(block_m))
    count = launcher(
        sort.count_kernel,
        programs + (cdiv(mixture.tokens, form.rows) if form else 0),
        (*types, *((mixture.dtype, *form.types(mixture.dtype)) if form else (None,) * 3)),
        (mixture.tokens, *sizes),
        (mixture.experts, form and as_constants(form)),
        pdl,
        8,
    )
    placers = cdiv(mixture.choices, BLOCK.value) + 1
    place = programs > 1 and launcher(sort.place_kernel, placers, types, sizes, (mixture.experts,), pdl, 8)

    def run(scratch: Scratch, batch: Batch) -> tuple[Rows, Routes]:
        counters, table, order = (scratch.new(torch.int32, size) for size in words)
        rows = form and scratch.rows(mixture.tokens, form, mixture.dtype)
        count(batch.ids, counters, table, order, *((batch.x, *rows) if rows else (None,) * 3))
        if place:
            place(batch.ids, counters, table, order)
        return rows or (batch.x, None), (None, table, order)

    return run


def _batched_sort(mixture: Mixture, block_m: int, pdl: bool) -> Callable[..., tuple[Rows, Routes]]:
    types, words = (mixture.id_type, torch.int32, torch.int32), sort.sort_words(mixture, block_m)[1:]
    sizes = mixture.capacity, block_m, mixture.most_tiles(block_m)
    start = launcher(sort.batched_table_kernel, mixture.experts + 1, types, sizes, (mixture.experts,), pdl, 4)

    def run(scratch: Scratch, batch: Batch) -> tuple[Rows, Routes]:
        table, order = (scratch.new(torch.int32, size) for size in words)
        start(batch.ids, table, order)
        return (batch.x, None), (None, table, order)

    return run


def sorting(mixture: Mixture, form: Form | None, block_m: int, pdl: bool) -> Callable[..., tuple[Rows, Routes]]:
    """From the scratch and a batch to its routes, and to x in the `form`."""
    if form and (mixture.capacity or mixture.is_fp8 or block_m == 1):
        round_tokens, route = _rounding_tokens(mixture, form, pdl), sorting(mixture, None, block_m, pdl)
        return lambda scratch, batch: (round_tokens(scratch, batch), route(scratch, batch)[1])
    if mixture.capacity:
        return _batched_sort(mixture, block_m, pdl)
    if block_m > 1:
        return _counting_sort(mixture, form, block_m, pdl)
    return lambda _, batch: ((batch.x, None), (batch.ids, None, None))


def combining(mixture: Mixture, pdl: bool, splits: int = 1) -> Start:
    tokens, columns = 64 if INTERPRETED else 1, 512  # With more, ptxas loads even six choices in two goes.
    programs = cdiv(mixture.tokens, tokens) * cdiv(mixture.hidden, columns)
    types = (mixture.dtype, mixture.id_type, mixture.dtype)
    constants = (as_constants(mixture.down), mixture.scale, splits, tokens, columns)
    discards = 2 * splits * mixture.likely_choices * mixture.hidden in _DISCARDED_BYTES
    return launcher(steps.combine_kernel, programs, types, (mixture.tokens, int(discards)), constants, pdl, 4)


@functools.lru_cache(maxsize=4096)
def localizing(device: torch.device, id_type: torch.dtype, choices: int, all_experts: int, pdl: bool) -> Start:
    """`device` must be current."""
    types, programs = (id_type, torch.int32, torch.int32), cdiv(choices, BLOCK.value)
    return launcher(steps.localize_kernel, programs, types, (choices, all_experts), (), pdl, 8)
