"""The launches of a whole layer, built once for a `Mixture`."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..common.base import INTERPRETED, cdiv
from ..common.problem import as_constants
from ..common.rows import Form
from . import sort
from .launch import Start, launcher
from .problem import Mixture, Projection, Weights
from .steps import combine_kernel, rows_kernel
from .tiles import ENTRY, HEADER

Run = Callable[[Tensor, Tensor, Tensor, Weights, Weights, Tensor], None]  # of x, ids, weights, up, down and the output
Rows = tuple[Tensor, Tensor | None]  # and their scales


class MultiplyConfig(Protocol):
    def form(self, projection: Projection) -> Form | None:
        """How it wants its rows of A."""

    def launcher(self, mixture: Mixture, projection: Projection, block_m: int, handed: int) -> Start:
        """It takes A, its scales, B's codes and scales, and the tensors of `Mixture.pointer_types`."""


class Config(NamedTuple):
    block_m: int  # the most rows of a tile; with one, nothing is sorted
    up: MultiplyConfig
    down: MultiplyConfig
    pdl: bool = False  # on Hopper
    handed: int = 0  # row tiles that Hopper's down multiply may start before the up multiply has ended


def _new_rows(like: Tensor, form: Form) -> Rows:
    kind, scale_kind = form.types(like.dtype)
    scales = like.new_empty((len(like), form.scales), dtype=scale_kind) if scale_kind else None
    return like.new_empty((len(like), form.length), dtype=kind), scales


def _rounding(mixture: Mixture, config: Config, form: Form | None, of_slots: bool) -> Callable[..., Rows]:
    if form is None:
        return lambda a, *_: (a, None)
    m = mixture.choices if of_slots else mixture.tokens
    routes = mixture.pointer_types(mixture.up, config.block_m > 1)[2:4] if of_slots else (None, None)
    types, constants = (mixture.dtype, *routes, *form.types(mixture.dtype)), (mixture.experts, as_constants(form))
    start = launcher(rows_kernel, cdiv(m, form.rows), types, (m,), constants, config.pdl, 8)

    def run(a: Tensor, ids: Tensor | None = None, table: Tensor | None = None) -> Rows:
        rows = _new_rows(a, form)
        start(a, ids, table, *rows)
        return rows

    return run


def _sorting(mixture: Mixture, config: Config) -> Callable[[Tensor, Tensor], tuple[Rows, tuple]]:
    """From x and the ids to the up multiply's rows, and the multiplies' ids, table and order."""
    form, experts = config.up.form(mixture.up), mixture.experts
    if config.block_m == 1:
        rounded = _rounding(mixture, config, form, False)
        return lambda x, ids: (rounded(x), (ids, None, None))
    programs = sort.programs_for(mixture.choices, config.pdl)
    tiles = mixture.most_tiles(config.block_m)
    words = (2 * programs * sort.bins_for(experts), HEADER.value + tiles * ENTRY.value, mixture.choices + 7 * experts)
    types, sizes = (mixture.id_type, *[torch.int32] * 3), (mixture.choices, programs, config.block_m, tiles)
    count = launcher(
        sort.count_kernel,
        programs + (cdiv(mixture.tokens, form.rows) if form else 0),
        (*types, mixture.dtype, *(form.types(mixture.dtype) if form else (None, None))),
        (mixture.tokens, *sizes),
        (experts, form and as_constants(form)),
        config.pdl,
        8,
    )
    place = programs > 1 and launcher(sort.place_kernel, programs, types, sizes, (experts,), config.pdl, 8)

    def run(x: Tensor, ids: Tensor) -> tuple[Rows, tuple]:
        counters, table, order = (x.new_empty(size, dtype=torch.int32) for size in words)
        rows = form and _new_rows(x, form)
        count(ids, counters, table, order, x, *rows or (None, None))
        if place:
            place(ids, counters, table, order)
        return rows or (x, None), (None, table, order)

    return run


def _combining(mixture: Mixture, pdl: bool) -> Start:
    tokens, columns = (64, 512) if INTERPRETED else (1, 1024)
    blocks = cdiv(mixture.tokens, tokens) * cdiv(mixture.hidden, columns)
    types = (mixture.dtype, mixture.id_type, mixture.dtype)
    constants = (as_constants(mixture.down), tokens, columns)
    return launcher(combine_kernel, blocks, types, (mixture.tokens,), constants, pdl, 4)


def build(mixture: Mixture, config: Config) -> Run:
    up, down = mixture.up, mixture.down
    sort_choices, combine = _sorting(mixture, config), _combining(mixture, config.pdl)
    gated_form = config.down.form(down)
    # The last tile is never handed over, so that the down multiply cannot end before the up.
    handed = 0 if gated_form or config.block_m == 1 else min(config.handed, mixture.most_tiles(config.block_m) - 1)
    start_up = config.up.launcher(mixture, up, config.block_m, handed)
    round_gated = _rounding(mixture, config, gated_form, True)
    start_down = config.down.launcher(mixture, down, config.block_m, handed)
    gated_shape, results_shape = (mixture.choices, up.out_width), (mixture.choices, down.out_width)

    def run(x: Tensor, ids: Tensor, weights: Tensor, up: Weights, down: Weights, out: Tensor) -> None:
        """Each buffer is let go once its reader is launched, so that the next can take its memory."""
        rows, routes = sort_choices(x, ids)
        gated = x.new_empty(gated_shape)
        start_up(*rows, *up, None, *routes, gated)
        if not handed:  # or else the up multiply still reads them while the results are written
            del rows
        rounded = round_gated(gated, *routes[:2])
        del gated
        results = x.new_empty(results_shape)
        start_down(*rounded, *down, weights, *routes, results)
        combine(results, ids, out)

    return run
