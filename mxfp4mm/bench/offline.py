"""Compile kernels for a GPU that is not here, through Triton's own launch path."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from .. import submission
from ..kernels.common.problem import Problem
from ..kernels.common.scales import scale_shape
from ..kernels.hopper import HopperConfig
from ..kernels.moe import plan
from ..kernels.moe.dispatch import build_for, choose
from ..kernels.moe.problem import Batch, Mixture, Weights
from ..kernels.moe.scratch import Scratch
from ..kernels.portable.linear import General
from ..submission import Aiter, Gfx950, Plan, Portable, Shape, padded_scale_shape

Config = Portable | Aiter | Gfx950 | HopperConfig
GFX950 = GPUTarget("hip", "gfx950", 64)
HOPPER = GPUTarget("cuda", 90, 32)
_SHARED_BYTES = {"hip": 160 * 1024, "cuda": 227 * 1024}


class Launch(NamedTuple):
    """One launch as the driver receives it. `files` are the compiler's outputs, by suffix."""

    name: str
    grid: tuple[int, int, int]
    metadata: Any
    files: dict[str, str]
    signature: dict[str, str]
    arguments: tuple


class OfflineDriver:
    """Answers for `target`, and hands every launch to `on_launch` in place of a GPU."""

    def __init__(self, target: GPUTarget, on_launch: Callable[[Launch], None]) -> None:
        self.target = target
        self.on_launch = on_launch
        self.utils = self

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> GPUTarget:
        # Triton keeps compiled kernels by device, so no real device may share this name.
        return self.target

    def get_active_torch_device(self) -> torch.device:
        return torch.device("meta")

    def get_current_stream(self, device: object) -> int:
        return 0

    def get_device_properties(self, device: object) -> dict[str, int]:
        return {"max_shared_mem": _SHARED_BYTES[self.target.backend]}

    def load_binary(self, name: str, *_: object) -> tuple[str, str, int, int, int]:
        return name, name, 0, 0, 1024

    def unload_module(self, module: object) -> None:
        """Nothing was loaded."""

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        cache = triton.runtime.cache.get_cache_manager(metadata.hash)
        files = {name.rpartition(".")[2]: path for name, path in cache.get_group(f"{metadata.name}.json").items()}

        def launch(x: int, y: int, z: int, *rest: Any) -> None:
            arguments = rest[-len(source.signature) :]
            # Triton keeps this launcher, so it must find the driver that is active by then.
            triton.runtime.driver.active.on_launch(
                Launch(metadata.name, (x, y, z), metadata, files, source.signature, arguments)
            )

        return launch


@contextlib.contextmanager
def standing_in(target: GPUTarget, on_launch: Callable[[Launch], None]) -> Iterator[None]:
    """Make an `OfflineDriver` Triton's driver for a while."""
    # None brings back the driver that Triton finds by itself.
    triton.runtime.driver.set_active(OfflineDriver(target, on_launch))
    try:
        yield
    finally:
        triton.runtime.driver.set_active(None)


def plan_of(config: Config, shape: Shape) -> Plan:
    """For the leaderboard's task."""
    return config.plan(Problem(*shape, shape[1])) if isinstance(config, HopperConfig) else config.build(*shape)


def compile_launches(target: GPUTarget, config: Config, shape: Shape) -> list[Launch]:
    """Compile what `config` launches for `shape`. Nothing runs, and no memory is allocated."""
    m, n, k = shape
    a = torch.empty((m, k), dtype=torch.bfloat16, device="meta")
    codes = a.new_empty((n, k // 2), dtype=torch.uint8)
    launches: list[Launch] = []
    with standing_in(target, launches.append):
        plan_of(config, shape).run(a, codes, codes.new_empty(padded_scale_shape(n, k)))
    return launches


def compile_problem(target: GPUTarget, config: HopperConfig | General, problem: Problem) -> list[Launch]:
    """As `compile_launches`, for a config of the package."""
    meta = partial(torch.empty, device="meta")
    a, codes = meta(problem.m, problem.k, dtype=problem.dtype), meta(problem.n, problem.k // 2, dtype=torch.uint8)
    bias = problem.bias_type and meta(problem.width, dtype=problem.bias_type)
    launches: list[Launch] = []
    with standing_in(target, launches.append):
        config.plan(problem).run(a, codes, codes.new_empty(scale_shape(problem.n, problem.k, problem.format)), bias)
    return launches


def compile_experts(target: GPUTarget, mixture: Mixture, config: plan.Config | None = None) -> list[Launch]:
    """As `compile_launches`, for the plan that a layer of experts gets on `target`."""
    meta, m = partial(torch.empty, device="meta"), mixture
    up, down = (
        Weights(meta(4, dtype=torch.uint8), meta(4, dtype=torch.uint8), meta(1, dtype=kind) if kind else None)
        for kind in (m.up_bias_type, m.down_bias_type)
    )
    x = meta(m.tokens, 1, dtype=torch.float8_e4m3fn if m.is_fp8 else m.dtype)
    weights = meta(1, dtype=m.weight_type) if m.weight_type else None
    x_scales = meta(1, 1, 1) if m.is_fp8 else None
    batch, out = Batch(x, meta(1, dtype=m.id_type), weights, x_scales), meta(1, dtype=m.dtype)
    launches: list[Launch] = []
    with standing_in(target, launches.append):
        run = build_for(m, config or choose(m, f"{target.backend}:{target.arch}"))
        run(batch, up, down, out, Scratch(x.device))
    return launches


def settle_cache_keys() -> None:
    """Triton's key for a kernel depends on what it hashed before. One order lets processes share its cache."""
    kernels = [module for name, module in sorted(sys.modules.items()) if name.startswith("mxfp4mm.kernels.")]
    for module in (submission, *kernels):
        for value in vars(module).values():
            if isinstance(value, triton.JITFunction):
                with contextlib.suppress(AttributeError):  # This Triton may lack a vendor's part of Gluon.
                    hash(value)
