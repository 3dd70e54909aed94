"""A config's time, from counts of what it does and a cost for each. `mxfp4mm fit` finds the costs.

Some work goes in series. The rest keeps several resources busy at once, of which the slowest mostly decides.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...common.base import cdiv
from ...common.problem import Problem
from ..common.launch import sm_count
from ..common.scheduler import can_cluster
from ..direct import HopperDirect
from ..fused import HopperFused
from ..persistent import HopperPersistent
from ..skinny import HopperSkinny
from ..staged import HopperStaged
from .candidates import HopperConfig

Costs = Mapping[str, float]  # microseconds, by the name of a count
COSTS: dict[str, Costs] = json.loads(Path(__file__).with_name("costs.json").read_text())
_ADDING_LAUNCH = 0.5  # µs that staged partials must save the GPU, since outside a graph a launch costs the host about 8
_SPLIT = 0.05  # µs for each of the first four, to break ties: the estimate of a split K is the least sure


class Counts(NamedTuple):
    """All but the bytes are those of the busiest SM."""

    serial: dict[str, Any]
    memory: dict[str, Any]
    cache: dict[str, Any]
    arithmetic: dict[str, Any]
    latency: dict[str, Any]


def _emptiness(ctas: int, together: int) -> float:
    """The share of the card that the last of several waves leaves idle."""
    slots = together * sm_count()
    return -ctas % slots / slots if ctas > slots else 0


def _direct(config: HopperDirect, problem: Problem) -> Counts:
    (m, n, k), warps = problem.shape, config.warps
    row_tiles = cdiv(m, config.block_m)
    ctas, steps = row_tiles * cdiv(n, config.block_n), cdiv(k, 64 * warps)
    in_turn = cdiv(ctas, sm_count())
    looping_registers = 40 + 2 * config.block_m + (config.block_m + 24) * config.block_n // 32  # may be under the limit
    room = max(config.ctas, 4 * (64 // cdiv(looping_registers, 8)) // warps if steps > 8 else 0)
    waves, warp_steps = cdiv(in_turn, room), in_turn * k / 64
    variant = f"{config.block_m} x {config.block_n}, {warps} warps"
    return Counts(
        serial={
            "launch": 1,
            f"{variant}: wave": waves,
            "step of a partial wave": steps * _emptiness(ctas, room),
            f"{variant}: step beside an early CTA": (room > in_turn) * k / 64,
        },
        memory={"weight": n * k},
        cache={"activation": ctas * config.block_m * k},
        arithmetic={f"{variant}: warp's step": warp_steps, "decoded column": warp_steps * config.block_n},
        latency={},
    )


def _fused(config: HopperFused, problem: Problem) -> Counts:
    ctas, chunks, tile = math.prod(config.grid(problem)), config.chunks(problem), config.block_m * config.block_n
    return Counts(
        serial={
            "launch": 1,
            "launch of clusters": config.splits > 1,
            "value added in a cluster": (config.splits > 1) * tile,
            "rounded row": chunks * config.block_m,
            "stored value": ctas * tile / config.splits,
        },
        memory={"weight": problem.n * problem.k},
        cache={},
        arithmetic={"decoded column": chunks * config.block_n, "multiplied value": chunks * tile},
        latency={"chunk": chunks},
    )


def _skinny(config: HopperSkinny, problem: Problem) -> Counts:
    (m, n, k), ctas = problem.shape, config.tiles(problem) * config.splits
    in_turn, chunks = cdiv(ctas, sm_count()), cdiv(k, 128 * config.splits)
    waves, steps = cdiv(in_turn, config.ctas), cdiv(chunks, config.warps)
    strips, eights = in_turn * chunks * config.block_n / 16, cdiv(config.block_m, 8)
    return Counts(
        serial={
            "launch": 1,
            "launch of clusters": config.splits > 1,
            "added sum": in_turn * config.warps * config.block_n * eights,
            "step beside an early CTA": (in_turn < config.ctas) * steps,
            "step of a partial wave": steps * _emptiness(ctas, config.ctas),
        },
        memory={"weight": n * k},
        cache={"activation": in_turn * chunks * min(m, config.block_m), "copied strip": strips},
        arithmetic={"decoded strip": strips, "multiplied strip": strips * eights, "chunk": in_turn * chunks},
        latency={"step": waves * steps, "step of a strip": waves * steps * config.block_n},
    )


def _staged(config: HopperStaged, problem: Problem) -> Counts:
    (_, n, k), work, tiling = problem.shape, config.work(problem), config.tiling(problem)
    whole, split = (cdiv(count, sm_count()) for count in (work.whole_tiles, work.work_tiles - work.whole_tiles))
    most, tile = config.together(tiling), config.block_m * config.block_n
    together, steps = min(most, whole + split), whole * work.steps + split * work.split_steps
    whole_waves, waves = cdiv(whole, together), cdiv(whole + split, together)
    last_steps = work.steps if waves == whole_waves else work.split_steps
    in_series = whole_waves * work.steps + (waves - whole_waves) * work.split_steps
    last_ctas = work.whole_tiles if waves == whole_waves else work.work_tiles
    partials = config.has_partials(work) * (work.work_tiles - work.whole_tiles)
    a_bytes = 128 * tiling.box_rows * tiling.copiers if problem.repacked else tiling.a_stage_bytes
    variant, rows = f"{config.block_n} columns, {config.slices} slices, {config.stages} stages", config.block_m
    widens_nibbles = problem.activation_bits == 16 and not problem.repacked
    return Counts(
        serial={
            "launch": 1,
            "launch to reorder A": widens_nibbles,
            "rounded activation": problem.m * k * (not problem.repacked),
            "launch of clusters": can_cluster(work),
            "value added in a cluster": can_cluster(work) * config.slices * tile,
            "launch to add partials": partials > 0,
            "partial": partials * tile,
            f"{variant}: CTA": (whole + split) / together,
            "stored value": (whole + split) * config.slices * tile,
            "shared SM": together > 1,
            "step of a partial wave": last_steps * _emptiness(last_ctas, most) * (most > 1),
            "step of a partial wave of small CTAs": last_steps * _emptiness(last_ctas, most) * (most > 3),
            "step of a lone CTA beside an early one": (most > whole + split == 1) * steps,
            "step beside an early CTA": (most > whole + split > 1) * (work.steps if whole else work.split_steps),
        },
        memory={"weight": n * k, "product": problem.m * n * k},
        cache={"byte": work.row_tiles * work.column_tiles * work.steps * (a_bytes + tiling.b_stage_bytes)},
        arithmetic={
            "warp's step": steps * config.warps,
            "warp's step of nibbles": steps * config.warps * widens_nibbles,
            "multiplied row": steps * config.warps * rows,
        },
        latency={
            "step": in_series,
            "step of a row": in_series * rows,
            f"{variant}: step": in_series,
            f"{variant}: step of a row": in_series * rows,
            "step beside another CTA": in_series * (together - 1),
            "step of a row beside another CTA": in_series * rows * (together - 1),
        },
    )


def _persistent(config: HopperPersistent, problem: Problem) -> Counts:
    work = config.work(problem)
    whole, split = (cdiv(count, sm_count()) for count in (work.whole_tiles, work.work_tiles - work.whole_tiles))
    steps = whole * work.steps + split * work.split_steps
    partials = config.has_partials(work) * (work.work_tiles - work.whole_tiles)
    return Counts(
        serial={
            "launch": 1,
            "row added in a cluster": config.in_cluster(work) * config.block_m,
            "launch to add partials": partials > 0,
            "partial": partials * config.block_m,
            "stored row": (whole + split) * config.block_m,
        },
        memory={"product": problem.m * problem.n * problem.k},  # A busy card lowers its clock.
        cache={},
        arithmetic={"multiplied row": steps * config.height},
        latency={
            "step": steps,
            "step of a row": steps * config.height,
            "step of nibbles": steps * (not problem.repacked),
        },
    )


def counts(config: HopperConfig, problem: Problem) -> tuple[str, Counts]:
    """The name of the costs that apply, and the counts."""
    bits = problem.activation_bits
    if isinstance(config, HopperDirect):
        return f"direct, {bits} bits", _direct(config, problem)
    if isinstance(config, HopperFused):
        return f"fused, {bits} bits", _fused(config, problem)
    if isinstance(config, HopperSkinny):
        return f"skinny, {bits} bits", _skinny(config, problem)
    if isinstance(config, HopperStaged):
        return f"staged, {bits} bits", _staged(config, problem)
    return f"persistent, {bits} bits", _persistent(config, problem)


def microseconds(counted: Counts, costs: Costs) -> Any:
    """The counts may be arrays too. A variant that was never timed has only the costs that all share."""
    serial, *at_once = (sum(costs.get(name, 0) * count for name, count in group.items()) for group in counted)
    return serial + sum(time**4 for time in at_once) ** (1 / 4)


def estimate(config: HopperConfig, problem: Problem, costs: Mapping[str, Costs] = COSTS) -> float:
    name, counted = counts(config, problem)
    return microseconds(counted, costs[name])


def price(config: HopperConfig, problem: Problem, costs: Mapping[str, Costs] = COSTS) -> float:
    """What the chooser wants least of. Only servers repack their codes, and they run small batches in graphs."""
    burdens_host = (
        isinstance(config, HopperStaged) and not problem.repacked and config.has_partials(config.work(problem))
    )
    splits = config.splits if isinstance(config, HopperStaged | HopperPersistent) else 1
    return estimate(config, problem, costs) + _ADDING_LAUNCH * burdens_host + _SPLIT * min(splits, 4)
