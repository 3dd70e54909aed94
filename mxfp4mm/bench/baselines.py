"""What `bench` times beside a submission: the floor, bf16, and the peers that are installed."""

import importlib
import importlib.util
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..submission import load_aiter
from ..task import input_t
from .timing import Contender

_FLOOR_BLOCK = 1024


@triton.jit
def _xor_share(source: tl.tensor, mixed: tl.tensor, SIZE: tl.constexpr, PROGRAMS: tl.constexpr) -> tl.tensor:
    BLOCK: tl.constexpr = mixed.shape[0]
    for turn in tl.static_range(0, SIZE, PROGRAMS * BLOCK):
        index = turn + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        mixed ^= tl.load(source + index, index < SIZE, 0)
    return mixed


@triton.jit
def _floor_kernel(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    A_SIZE: tl.constexpr,
    CODES_SIZE: tl.constexpr,
    SCALES_SIZE: tl.constexpr,
    OUT_SIZE: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A thread reads its 16-byte pieces of each input, and writes their XOR to its pieces of C."""
    mixed = _xor_share(codes, tl.zeros((BLOCK,), tl.int32), CODES_SIZE, PROGRAMS)
    mixed = _xor_share(scales, _xor_share(a, mixed, A_SIZE, PROGRAMS), SCALES_SIZE, PROGRAMS)
    for turn in tl.static_range(0, OUT_SIZE, PROGRAMS * BLOCK):
        index = turn + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + index, mixed, index < OUT_SIZE)


def floor_call(a: Tensor, codes: Tensor, scales: Tensor) -> Callable[[], Tensor]:
    out = a.new_empty((a.shape[0], codes.shape[0]))
    words = [tensor.view(torch.uint8).view(torch.int32) for tensor in (a, codes, scales, out)]
    sizes = [tensor.numel() for tensor in words]
    programs = triton.cdiv(max(sizes[1], max(sizes) // 4), _FLOOR_BLOCK)

    def call() -> Tensor:
        _floor_kernel[(programs,)](*words, *sizes, programs, _FLOOR_BLOCK, num_warps=8)
        return out

    return call


def _bf16(data: input_t) -> Callable[[], Tensor]:
    return partial(torch.nn.functional.linear, data[0], data[1])


def aiter_reference(data: input_t) -> Tensor:
    """The runner's own reference: aiter's quantiser, shuffle and GEMM."""
    aiter = load_aiter()
    codes, scales = importlib.import_module("aiter.ops.triton.quant").dynamic_mxfp4_quant(data[0])
    scales = importlib.import_module("aiter.utility.fp4_utils").e8m0_shuffle(scales)
    codes, scales = codes.view(aiter.dtypes.fp4x2), scales.view(aiter.dtypes.fp8_e8m0)
    return aiter.gemm_a4w4(codes, data[3], scales, data[4], dtype=aiter.dtypes.bf16, bpreshuffle=True)


def humming_layer(weight: Tensor, bits: int = 16, bias: Tensor | None = None) -> Any:
    """Humming's layer for a dense `weight` [N, K] or [experts, N, K]. It has FP8 activations, but none of 4 bits."""
    layer = importlib.import_module("humming.layer").HummingLayer(
        shape_n=weight.shape[-2],
        shape_k=weight.shape[-1],
        weight_config={"dtype": "float4e2m1", "scale_dtype": "float8e8m0", "group_size": 32},
        input_config={"dtype": "float8e4m3"} if bits == 8 else None,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=len(weight) if weight.dim() == 3 else None,
        has_bias=bias is not None,
        torch_dtype=weight.dtype,
    )
    layer.cuda().load_from_unquantized(weight)
    if bias is not None:
        layer.bias.copy_(bias)
    layer.transform()
    return layer


def humming_tuning(layer: Any, m: int, gemm_type: str = "dense") -> str:
    """Humming's own choice for this M. Left alone, it would first compile its kernels for every other M too."""
    choices = importlib.import_module("humming.tune").get_heuristics_config(layer.humming_config, gemm_type=gemm_type)
    return json.dumps([row for row in choices if row[0] < m <= row[1]])


def _humming(data: input_t) -> Callable[[], Tensor]:
    layer = humming_layer(data[1])
    call = partial(layer, data[0], tuning_config=humming_tuning(layer, len(data[0])))
    call()  # A new layer sets itself up in its first call.
    return call


def _gemlite(data: input_t) -> Callable[[], Tensor]:
    a, b = data[:2]
    linear = torch.nn.Linear(b.shape[1], b.shape[0], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(b.clone(), requires_grad=False)
    converter = importlib.import_module("gemlite.helper").A16W4_MXFP(device=a.device, dtype=torch.bfloat16)
    return partial(converter.from_linear(linear), a)


NAMES = ("bf16", "floor", "aiter", "humming", "gemlite")
FLOOR = Contender(
    "floor", lambda data: floor_call(data[0], data[3], data[4]), False, "only reads the inputs once and writes C"
)


def available() -> dict[str, Contender]:
    """The baselines that can run here, by their names on the command line."""
    blas = "hipBLASLt" if torch.version.hip else "cuBLAS"
    less_work = "does less: it leaves A in bf16, and chooses its own weight layout"
    found = {
        "bf16": Contender(f"{blas} bf16", _bf16, False, "does not quantise A, and reads bf16 weights"),
        "floor": FLOOR,
    }
    if torch.version.hip and load_aiter():
        found["aiter"] = Contender("aiter", lambda data: partial(aiter_reference, data))
    if not torch.version.hip and importlib.util.find_spec("humming"):
        found["humming"] = Contender("Humming", _humming, False, less_work)
    if importlib.util.find_spec("gemlite"):
        found["gemlite"] = Contender("GemLite", _gemlite, False, less_work)
    return found
