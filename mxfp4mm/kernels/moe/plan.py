"""The launches of a whole layer, built once for a `Mixture`."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from ..common.rows import Form
from .launch import Start
from .launches import combining, rounding_gated, sorting
from .problem import Batch, Mixture, Projection, Weights
from .scratch import Scratch

Run = Callable[[Batch, Weights, Weights, Tensor, Scratch], None]  # of the up and down weights, and the output


class MultiplyConfig(Protocol):
    @property
    def splits(self) -> int:
        """Of K. The down multiply writes a row of results for each choice and split."""

    @property
    def combines(self) -> bool:
        """Whether, as the down multiply, it adds a token's results itself and writes the layer's output."""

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


def build(mixture: Mixture, config: Config) -> Run:
    up, down, block_m, pdl = mixture.up, mixture.down, config.block_m, config.pdl
    sort_choices = sorting(mixture, config.up.form(up), block_m, pdl)
    # With 16 bits, an up multiply writes its rows as a down multiply of its kind wants them.
    gated_form = None if mixture.activation_bits == 16 else config.down.form(down)
    # The last tile is never handed over, so that the down multiply cannot end before the up.
    handed = 0 if block_m == 1 else min(config.handed, mixture.most_tiles(block_m) - 1)
    start_up = config.up.launcher(mixture, up, block_m, handed)
    round_gated = rounding_gated(mixture, gated_form, block_m, handed, pdl)
    start_down = config.down.launcher(mixture, down, block_m, handed)
    combine = None if mixture.capacity or config.down.combines else combining(mixture, pdl, config.down.splits)
    gated_shape = (mixture.choices, up.out_width)
    results_shape = (mixture.choices * config.down.splits, down.out_width)

    def run(batch: Batch, up: Weights, down: Weights, out: Tensor, scratch: Scratch) -> None:
        """Each buffer is let go once its reader is launched, unless that may still run as the next is written."""
        rows, routes = sort_choices(scratch, batch)
        gated = scratch.new(mixture.dtype, *gated_shape)
        start_up(*rows, *up, None, *routes, gated)
        if not handed:
            del rows
        rounded = round_gated(scratch, gated, *routes[:2])
        if not handed:
            del gated
        results = scratch.new(mixture.dtype, *results_shape) if combine else out
        start_down(*rounded, *down, batch.weights, *routes, results)
        if combine:
            combine(results, batch.ids, out)

    return run
