"""The view of a server: layers run back to back in a CUDA graph, each on weights that no cache holds."""

import copy
import functools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import Linear, dequantize
from ..kernels.common.repacking import Layout, repack, served_layout
from ..serving.linear import packed_linear
from . import baselines, offline
from .cases import Case

WEIGHT_BYTES = 300e6  # of all the copies of a layer
NAMES = ("bf16", "floor", "humming")
OURS = "mxfp4mm"
_MOST_COPIES = 512
_WORKER_BYTES_PER_WEIGHT = 16


class Mode(NamedTuple):
    activation_bits: int = 4
    dtype: torch.dtype = torch.bfloat16
    bias: bool = False

    @property
    def layout(self) -> Layout:
        return served_layout(self.activation_bits, self.dtype)

    def __str__(self) -> str:
        return f"{str(self.dtype)[6:]} activations at {self.activation_bits} bits, {'a' if self.bias else 'no'} bias"


class Weights(NamedTuple):
    """Row-major."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None


@functools.lru_cache(maxsize=1)
def random_weights(n: int, k: int, mode: Mode) -> Weights:
    """Any codes, and the scales of a trained layer."""
    generator = torch.Generator("cuda").manual_seed(0)
    draw = partial(torch.randint, dtype=torch.uint8, device="cuda", generator=generator)
    bias = torch.randn(n, dtype=mode.dtype, device="cuda", generator=generator) if mode.bias else None
    return Weights(draw(0, 256, (n, k // 2)), draw(119, 123, (n, k // 32)), bias)


def random_activations(case: Case, mode: Mode) -> Tensor:
    generator = torch.Generator("cuda").manual_seed(case.seed)
    return torch.randn((case.m, case.k), dtype=mode.dtype, device="cuda", generator=generator)


def _layer(name: str, weights: Weights, mode: Mode) -> nn.Module:
    if name in (OURS, "floor"):
        layer: Any = Linear.from_quantized(*weights, activation_bits=mode.activation_bits)
        layer.codes = repack(layer.codes, mode.layout)
        return layer
    dense = dequantize(weights.codes, weights.scales).to(mode.dtype)
    if name == "humming":
        return baselines.humming_layer(dense, mode.activation_bits, weights.bias)
    layer = nn.Linear(dense.shape[1], len(dense), mode.bias, "meta")
    layer.load_state_dict({"weight": dense} | ({"bias": weights.bias} if mode.bias else {}), assign=True)
    return layer.requires_grad_(False)


def copies_of(layer: nn.Module, total_bytes: float = WEIGHT_BYTES) -> list[nn.Module]:
    size = sum(tensor.nbytes for tensor in layer.state_dict().values())
    count = min(max(round(total_bytes / size), 2), _MOST_COPIES) if total_bytes else 1
    return [layer, *(copy.deepcopy(layer) for _ in range(count - 1))]


@functools.lru_cache(maxsize=len(NAMES) + 1)
def layers(name: str, n: int, k: int, mode: Mode, total_bytes: float = WEIGHT_BYTES) -> list:
    return copies_of(_layer(name, random_weights(n, k, mode), mode), total_bytes)


def calls(name: str, a: Tensor, n: int, mode: Mode, total_bytes: float = WEIGHT_BYTES) -> list[Callable[[], Tensor]]:
    """A call for each copy of the layer."""
    copies = layers(name, n, a.shape[1], mode, total_bytes)
    if name == "floor":
        return [baselines.floor_call(a[:1], layer.codes, layer.scales) for layer in copies]
    if name == OURS:
        settings = mode.activation_bits, n, mode.layout
        return [partial(packed_linear, a, layer.codes, layer.scales, layer.bias, *settings) for layer in copies]
    options = {"tuning_config": baselines.humming_tuning(copies[0], len(a))} if name == "humming" else {}
    return [partial(layer, a, **options) for layer in copies]


def _call_once(mode: Mode, name: str, case: Case) -> None:
    calls(name, random_activations(case, mode), case.n, mode, 0)[0]()
    layers.cache_clear()


def compile_ahead(names: Sequence[str], cases: Sequence[Case], mode: Mode) -> None:
    """Fill the compilers' caches on disk, in parallel. What fails here fails again later, and is reported then."""
    offline.settle_cache_keys()
    room = torch.cuda.mem_get_info()[0] // (2**30 + _WORKER_BYTES_PER_WEIGHT * max(case.n * case.k for case in cases))
    workers = min(len(os.sched_getaffinity(0)), len(cases), room)
    if workers > 2:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), offline.settle_cache_keys) as pool:
            for case in cases:
                for name in set(names) - {"bf16"}:
                    pool.submit(_call_once, mode, name, case)
