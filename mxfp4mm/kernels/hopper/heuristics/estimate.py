"""A config's time, from counts of what it does and a cost for each. `mxfp4mm fit` finds the costs.

Some work goes in series. The rest keeps several resources busy at once, of which the slowest mostly decides.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...base import cdiv
from ...problem import Problem
from ..common.launch import multiprocessors
from ..direct import HopperDirect
from ..persistent import HopperPersistent
from ..staged import HopperStaged
from .candidates import ServingConfig

Costs = Mapping[str, float]  # microseconds, by the name of a count
COSTS: dict[str, Costs] = json.loads(Path(__file__).with_name("costs.json").read_text())


class Counts(NamedTuple):
    """All but the bytes are those of the busiest multiprocessor."""

    serial: dict[str, Any]
    memory: dict[str, Any]
    cache: dict[str, Any]
    arithmetic: dict[str, Any]
    latency: dict[str, Any]


def _direct(config: HopperDirect, problem: Problem) -> Counts:
    (m, n, k), warps = problem.shape, config.warps
    row_tiles = cdiv(m, config.block_m)
    blocks, steps = row_tiles * n // config.block_n, cdiv(k, 64 * warps)
    in_turn = cdiv(blocks, multiprocessors())
    waves, warp_steps = cdiv(in_turn, config.blocks), in_turn * k / 64
    is_ragged = in_turn > config.blocks and blocks % (config.blocks * multiprocessors()) in range(1, multiprocessors())
    mode = "prefetching" if config.prefetch_kib else "plain"
    return Counts(
        {
            f"{mode} launch": 1,
            "warp": in_turn * warps,
            "added value": in_turn * warps * config.block_m * config.block_n,
            "step of a ragged wave": steps * is_ragged,
            "step of a crowded multiprocessor": steps * (config.blocks > in_turn),
        },
        {f"{mode} weight": n * k},
        {"value of A": blocks * config.block_m * k, "weight read again": (row_tiles - 1) * n * k},
        {
            f"{mode} warp's step": warp_steps,
            "decoded column": warp_steps * config.block_n,
            "loaded row": warp_steps * config.block_m,
        },
        {"wave": waves, f"{mode} step": waves * steps, "step of a column": waves * steps * config.block_n},
    )


def _staged(config: HopperStaged, problem: Problem) -> Counts:
    (m, n, k), work, tiling = problem.shape, config.work(problem), config.tiling_for(problem)
    whole, split = (cdiv(count, multiprocessors()) for count in (work.whole_tiles, work.shares - work.whole_tiles))
    together, tile = min(config.together(tiling), whole + split), config.block_m * config.block_n
    steps = whole * work.steps + split * work.split_steps
    waves = cdiv(whole + split, together)
    steps_in_series = cdiv(whole, together) * work.steps + (waves - cdiv(whole, together)) * work.split_steps
    return Counts(
        {
            "launch": 1,
            "value of A": m * k,
            "split launch": split > 0,
            "added value": (split > 0) * config.splits * tile,
            "partial": (work.shares - work.whole_tiles) * tile,
            "block": (whole + split) / together,
            "stored value": (whole + split) * config.parts * tile / together,
            "shared multiprocessor": together > 1,
            "stage": config.stages * (tiling.a_stage_bytes + tiling.b_stage_bytes) * together,
        },
        {"weight": n * k, "product": m * n * k},
        {"byte": work.row_tiles * work.column_tiles * work.steps * (tiling.a_stage_bytes + tiling.b_stage_bytes)},
        {
            "warp's step": steps * config.warps,
            "multiplied row": steps * config.warps * config.block_m,
            "row of a tall tile": steps * config.warps * max(config.block_m - 64, 0),
            "block's step": steps,
        },
        {
            "step": steps_in_series,
            "step of a row": steps_in_series * config.block_m,
            "stall": steps_in_series / (config.stages - 2),
        },
    )


def _persistent(config: HopperPersistent, problem: Problem) -> Counts:
    work = config.work(problem)
    whole, split = (cdiv(count, multiprocessors()) for count in (work.whole_tiles, work.shares - work.whole_tiles))
    steps = whole * work.steps + split * work.split_steps
    return Counts(
        {
            "launch": 1,
            "split launch": split > 0,
            "partial": (work.shares - work.whole_tiles) * config.block_m,
            "stored row": (whole + split) * config.block_m,
        },
        {"product": problem.m * problem.n * problem.k},  # A busy card lowers its clock.
        {},
        {"multiplied row": steps * config.block_m},
        {"step": steps, "step of a row": steps * config.block_m},
    )


def counts(config: ServingConfig, problem: Problem) -> tuple[str, Counts]:
    """The name of the costs that apply, and the counts."""
    bits = problem.activation_bits
    if isinstance(config, HopperDirect):
        return f"direct, {bits} bits", _direct(config, problem)
    if isinstance(config, HopperStaged):
        return f"staged, {bits} bits", _staged(config, problem)
    return f"persistent, {bits} bits", _persistent(config, problem)


def microseconds(counted: Counts, costs: Costs) -> Any:
    """The counts may be arrays too."""
    serial, *at_once = (sum(costs[name] * count for name, count in group.items()) for group in counted)
    return serial + sum(time**4 for time in at_once) ** (1 / 4)


def estimate(config: ServingConfig, problem: Problem, costs: Mapping[str, Costs] = COSTS) -> float:
    name, counted = counts(config, problem)
    return microseconds(counted, costs[name])
