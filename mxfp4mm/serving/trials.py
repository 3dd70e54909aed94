"""Each kind of plan that a layer needs, with a way to run it once and see whether it is right.

The weights are random, since a model's own may be dummies. A batch repeats a few rows, so that torch computes only
those. Torch, and not the portable kernel, is the judge: it needs no compiling, and shares no fault with Triton.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import dispatch, hopper
from ..kernels.common import nvfp4
from ..kernels.common.base import architecture_of, cdiv, padded_scale_shape
from ..kernels.common.in_torch import multiply_in_torch
from ..kernels.common.problem import Layer, Problem
from ..kernels.common.rows import FP8_BLOCK
from ..kernels.moe import dispatch as moe
from ..kernels.moe.in_torch import run_in_torch
from ..kernels.moe.problem import Batch, Mixture, Weights
from ..kernels.moe.router import Routing, route, route_in_torch, routing_launcher
from .rounding import unrounded_rows, unrounded_tokens

_ROWS, _EXPERTS = 61, 4
# Of a row's norm. A gated value that rounds the other way moves by a whole step.
_TOLERANCE = {16: 0.01, 8: 0.05, 4: 0.15}


class Trial(NamedTuple):
    name: str
    build: Callable[[], object]  # It asks Triton for Hopper's kernels.
    is_right: Callable[[], Tensor]


class _Draws:
    """They leave torch's own generator alone."""

    def __init__(self, device: torch.device) -> None:
        self.options: dict = {"device": device, "generator": torch.Generator(device).manual_seed(0)}

    def integers(self, low: int, end: int, *shape: int, dtype: torch.dtype | None) -> Tensor:
        return torch.randint(low, end, shape, dtype=torch.int32, **self.options).to(dtype)

    def values(self, *shape: int, dtype: torch.dtype | None) -> Tensor:
        """Their products add exactly, on the 8-bit tensor cores too."""
        return self.integers(-2, 3, *shape, dtype=dtype)

    def weights(self, layer: Layer, bias_type: torch.dtype | None, *experts: int) -> Weights:
        codes = self.integers(0, 256, *experts, layer.n, layer.k // 2, dtype=torch.uint8)
        rows, columns = padded_scale_shape(count := codes.shape[:-1].numel(), layer.k)
        if layer.format == "mxfp4":
            scales = self.integers(119, 122, rows, columns, dtype=torch.uint8)
        else:
            halves = self.integers(48, 72, count, layer.k // 16, dtype=torch.uint8)
            scales = nvfp4.shuffle_scales(halves, self.integers(1, 4, count, dtype=torch.float32) / 256)
        scales = scales[:count].unflatten(0, codes.shape[:-1]) if experts else scales
        return Weights(codes, scales, self.values(*experts, layer.width, dtype=bias_type) if bias_type else None)


def _repeated(rows: Tensor, count: int, dimension: int = 0) -> Tensor:
    return rows.index_select(dimension, torch.arange(count, device=rows.device) % _ROWS)


def _agree(got: Tensor, wanted: Tensor, bits: int) -> Tensor:
    norm = functools.partial(torch.linalg.vector_norm, dim=-1, dtype=torch.float32)
    return (norm(got - wanted) <= _TOLERANCE[bits] * norm(wanted)).all()


def _hopper_configs(problems: list[Problem]) -> Iterator[tuple[hopper.HopperConfig, Problem]]:
    """Any M may split K over a cluster, whose launch is the likeliest to break with a new Triton."""
    clustered = set()
    for problem in problems:
        yield (config := hopper.choose(problem)), problem
        if isinstance(config, hopper.HopperStaged | hopper.HopperPersistent) and type(config) not in clustered:
            clustered.add(type(config))
            yield dataclasses.replace(config, splits=2), problem._replace(m=min(problem.m, config.block_m))


def linear_trials(device: torch.device, longest: Problem) -> Iterator[Trial]:
    if few := unrounded_rows(longest.activation_bits):
        yield from _linear_trials(device, longest._replace(m=min(few, longest.m), activation_bits=16), 0)
    yield from _linear_trials(device, longest, few)


def _linear_trials(device: torch.device, longest: Problem, above: int) -> Iterator[Trial]:
    draws, bits = _Draws(device), longest.activation_bits
    codes, scales, bias = draws.weights(longest.layer, longest.bias_type)
    a = draws.values(_ROWS, longest.k, dtype=longest.dtype)
    wanted = multiply_in_torch(a, codes, scales, bits=bits, layout=longest.layout)
    wanted = wanted[:, : longest.width] + (0 if bias is None else bias)

    def trial(name: object, build: Callable, m: int) -> Trial:
        def is_right() -> Tensor:
            return _agree(build().run(_repeated(a, m), codes, scales, bias), _repeated(wanted, m), bits)

        return Trial(f"{name} at M = {m}", build, is_right)

    problems = [longest._replace(m=m) for m in dispatch.warming_rows(longest.m) if m > above]
    if dispatch.has_hopper_kernels(architecture_of(device)):
        for config, problem in _hopper_configs(problems):
            yield trial(config, functools.partial(config.plan, problem), problem.m)
    else:
        for problem in problems:
            yield trial("the portable kernel", functools.partial(dispatch.plan_for, device, problem), problem.m)


def dense_trials(device: torch.device, longest: Problem) -> Iterator[Trial]:
    draws = _Draws(device)
    a, weight = (draws.values(rows, longest.k, dtype=longest.dtype) for rows in (longest.m, longest.n))
    bias = draws.values(longest.n, dtype=longest.bias_type) if longest.bias_type else None
    wanted = torch.nn.functional.linear(a, weight) + (0 if bias is None else bias)

    def is_right(build: Callable, m: int) -> Tensor:
        return _agree(build().run(a[:m], weight, None, bias), wanted[:m], 16)

    for problem in (longest._replace(m=m) for m in dispatch.warming_rows(longest.m)):
        if config := hopper.choose_dense(problem):
            build = functools.partial(config.plan, problem, is_packed=False)
            yield Trial(f"{config} on 16-bit weights", build, functools.partial(is_right, build, problem.m))


def norm_trials(device: torch.device, like: tuple[int, torch.dtype]) -> Iterator[Trial]:
    """`like` are the rows' width and type."""
    draws, (width, dtype) = _Draws(device), like
    residual, first, second, weights = (draws.values(_ROWS, width, dtype=dtype) for _ in range(4))

    def is_right(build: Callable, has_second: bool, keeps_sum: bool) -> Tensor:
        normed, summed = got = first.new_zeros((2, *first.shape))
        build()(residual, first, second if has_second else None, weights[0], normed, summed if keeps_sum else None)
        total = residual + first + has_second * second
        wanted = torch.nn.functional.rms_norm(total, (width,), weights[0], 1.0), keeps_sum * total
        return _agree(got, torch.stack(wanted), 16)

    for form in itertools.product((False, True), repeat=2):
        build = functools.partial(hopper.norm_launcher, _ROWS, width, dtype, 1.0, *form)
        yield Trial("the norm", build, functools.partial(is_right, build, *form))


def router_trials(device: torch.device, like: tuple[Routing, int, torch.dtype, torch.dtype | None]) -> Iterator[Trial]:
    """`like` are the routing, its experts, and the types of its logits and any bias."""
    routing, experts, dtype, bias_type = like
    # Scores tie exactly or lie well apart, so that no rounding can reorder them.
    logits = _Draws(device).integers(-experts, 0, _ROWS, experts, dtype=dtype) / 16
    bias = torch.zeros(experts, dtype=bias_type, device=device) if bias_type else None
    wanted_ids, wanted_weights = route_in_torch(routing, logits, bias)

    def is_right(is_padding: Tensor | None) -> Tensor:
        ids, weights = route(routing, logits, bias, is_padding)
        return (ids == wanted_ids).all() & _agree(weights, wanted_weights, 16)

    for is_padding in (None, torch.zeros(_ROWS, dtype=torch.bool, device=device)):
        types = dtype, bias_type, None if is_padding is None else torch.uint8, torch.int32, torch.float32
        build = functools.partial(routing_launcher, routing, _ROWS, experts, types, True)
        yield Trial("the top-k", build, functools.partial(is_right, is_padding))


def experts_trials(device: torch.device, longest: Mixture) -> Iterator[Trial]:
    if few := unrounded_tokens(longest):
        yield from _experts_trials(device, longest._replace(tokens=few, activation_bits=16), 0)
    yield from _experts_trials(device, longest, few)


def _experts_trials(device: torch.device, longest: Mixture, above: int) -> Iterator[Trial]:
    """Only the first few experts get rows, so only those need memory."""
    m, draws = longest, _Draws(device)
    experts = min(_EXPERTS, m.experts, m.top_k if m.capacity else _EXPERTS)
    up, down = (draws.weights(p, p.bias_type, experts) for p in (m.up, m.down))
    rows = (experts, _ROWS) if m.capacity else (_ROWS,)
    x = draws.values(*rows, m.up.k, dtype=m.dtype)
    x_scales = draws.integers(1, 3, *rows, m.up.k // FP8_BLOCK.value, dtype=torch.float32) if m.is_fp8 else None
    if m.capacity:
        ids, weights = torch.full((experts,), _ROWS, device=device), None
    else:
        ids = draws.integers(0, experts, _ROWS, m.top_k, dtype=m.id_type)
        weights = draws.integers(1, 4, _ROWS, m.top_k, dtype=m.weight_type) / 4
    wanted, few = x.new_empty((*rows, m.hidden)), m._replace(experts=experts, capacity=m.capacity and _ROWS)
    run_in_torch(few, Batch(x, ids, weights, x_scales), up, down, wanted, None)

    def is_right(mixture: Mixture) -> Tensor:
        def grown(tensor: Tensor) -> Tensor:
            return _repeated(tensor, m.capacity or mixture.tokens, len(rows) - 1)

        used = min(cdiv(2 * mixture.likely_choices, m.experts), m.capacity) or mixture.tokens
        counts = (used * (torch.arange(m.experts, device=device) < experts)).to(m.id_type)
        batch = Batch(
            grown(x).to(torch.float8_e4m3fn) if m.is_fp8 else grown(x),
            counts if m.capacity else grown(ids),
            weights if weights is None else grown(weights),
            x_scales if x_scales is None else grown(x_scales),
        )
        out = torch.zeros_like(expected := grown(wanted))
        moe.run(mixture, batch, up, down, out)
        return _agree(out[..., :used, :], expected[..., :used, :], m.activation_bits)

    for mixture in (m._replace(tokens=tokens) for tokens in moe.warming_tokens(device, m, above)):
        config = moe.choose(mixture, architecture_of(device))
        build = functools.partial(moe.build_for, mixture, config)
        yield Trial(f"{config.up} at {mixture.tokens} tokens", build, functools.partial(is_right, mixture))
