"""A layer of gpt-oss-20b's experts with uniform routing, for the view of a server."""

import functools
import importlib
import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import Experts, dequantize
from . import baselines, expected
from .dense_layer import OURS, Mode, random_weights

EXPERTS, CHOICES, HIDDEN, INTERMEDIATE = 32, 4, 2880, 2880
NAMES = ("floor", "humming")
_COPIES = 2  # Each is 420 MB, and successive calls choose other experts.
_CALLS = 16


class Routed(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor


def random_routes(tokens: int, mode: Mode) -> list[Routed]:
    draw = {"device": "cuda", "generator": torch.Generator("cuda").manual_seed(0)}
    x = torch.randn((tokens, HIDDEN), dtype=mode.dtype, **draw)  # type: ignore[call-overload]
    best = [torch.rand((tokens, EXPERTS), **draw).topk(CHOICES) for _ in range(_CALLS)]  # type: ignore[call-overload]
    return [Routed(x, chosen.indices, chosen.values.softmax(1).to(mode.dtype)) for chosen in best]


@functools.cache
def _weights(mode: Mode) -> list[tuple]:
    """Row-major codes, scales and bias of the two projections."""
    shapes, with_bias = ((2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)), mode._replace(bias=True)
    drawn = (random_weights(EXPERTS * n, k, with_bias) for n, k in shapes)
    return [tuple(tensor.unflatten(0, (EXPERTS, -1)) for tensor in weights if tensor is not None) for weights in drawn]


@functools.cache
def _ours(mode: Mode) -> list[Experts]:
    up, down = _weights(mode)
    options = {"gate": "gpt_oss", "activation_bits": mode.activation_bits}
    return [Experts.from_quantized(up[:2], down[:2], up[2], down[2], **options) for _ in range(_COPIES)]


@functools.cache
def _hummings(mode: Mode) -> list[list]:
    def layer(codes: Tensor, scales: Tensor, _: Tensor) -> object:
        return baselines.humming_layer(dequantize(codes, scales).to(mode.dtype), mode.activation_bits)

    return [[layer(*projection) for projection in _weights(mode)] for _ in range(_COPIES)]


def _humming_call(layers: list, route: Routed) -> Callable[[], object]:
    """Its two multiplies alone. The tables are made beforehand, and nothing gates or combines."""
    tables_for = importlib.import_module("humming.testing.data").generate_moe_tensors
    choices, steps = route.ids.numel(), []
    for layer, top_k in zip(layers, (CHOICES, 1), strict=True):
        tuning = baselines.humming_tuning(layer, choices, "indexed")
        block_m = json.loads(tuning)[0][2]["block_shape"][0]
        _, _, order, experts, padded = tables_for(route.ids.int(), EXPERTS, "indexed", block_m)
        a = route.x if top_k > 1 else route.x.repeat(CHOICES, 1)
        tables = {"sorted_ids": order, "expert_ids": experts, "num_tokens_padded": padded, "top_k": top_k}
        configs = {"compute_config": json.dumps({"gemm_type": "indexed"}), "tuning_config": tuning}
        steps.append(partial(layer, a, **tables, **configs, valid_shape_m=choices))
    return lambda: [step() for step in steps]


def _floor_call(layer: Experts, route: Routed) -> Callable[[], object]:
    """Two launches that read as many experts' weights as the routing chose."""
    count, lowest = len(route.ids.unique()), int(route.ids.min())
    chosen = slice(first := min(lowest, EXPERTS - count), first + count)
    pairs = ((layer.gate_up_codes, layer.gate_up_scales), (layer.down_codes, layer.down_scales))
    steps = [baselines.floor_call(route.x[:1], *(x[chosen].flatten(0, 1) for x in pair)) for pair in pairs]
    return lambda: [step() for step in steps]


def calls(name: str, routes: list[Routed], mode: Mode) -> list[Callable[[], object]]:
    """A call for each routing, on the copies of the layer in turn."""
    if name == "humming":
        return [_humming_call(_hummings(mode)[turn % _COPIES], route) for turn, route in enumerate(routes)]
    layers = [_ours(mode)[turn % _COPIES] for turn in range(len(routes))]
    if name == OURS:
        return [partial(layer, *route) for layer, route in zip(layers, routes, strict=True)]
    return [_floor_call(layer, route) for layer, route in zip(layers, routes, strict=True)]


def fault(route: Routed, mode: Mode) -> str:
    up, down = _weights(mode)
    if mode.activation_bits == 8:  # The 8-bit tensor cores add these exactly, so the gated values round as they should.
        route = route._replace(x=route.x.sign())
    output = _ours(mode)[0](*route)
    return expected.experts_fault(output, *route, up, down, expected.gpt_oss_gate, mode.activation_bits)
