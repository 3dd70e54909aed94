"""Every way in which the library can run. Each takes a function and CPU tensors, and returns its result on the CPU."""

import dataclasses
import io
from unittest import mock

import pytest
import torch
from torch import nn

from mxfp4mm import ops, submission
from mxfp4mm.kernels import dispatch, hopper
from mxfp4mm.kernels.common.repacking import repack, served_layout
from mxfp4mm.kernels.hopper import (
    HopperDirect,
    HopperFused,
    HopperGrouped,
    HopperPersistent,
    HopperSkinny,
    HopperSkinnyCombine,
    HopperSkinnyExperts,
    HopperStaged,
)
from mxfp4mm.kernels.hopper.skinny.experts import widths_for
from mxfp4mm.kernels.moe import dispatch as moe
from mxfp4mm.kernels.moe.plan import Config

from .paths import always_discarding, dispatching, interpreter, needs_hopper, needs_runner_triton, to_gpu
from .simulator.device import SimulatedGpu

MODES = [
    pytest.param((bits, dtype), id=f"{bits}-{str(dtype)[6:]}")
    for bits in (4, 8, 16)
    for dtype in (torch.bfloat16, torch.float16)
]


def _saved(*objects):
    torch.save(objects, file := io.BytesIO())
    return file.getvalue()


def _run_saved(saved):
    function, arguments = torch.load(io.BytesIO(saved), weights_only=False)
    return _saved(function(*arguments))


def in_torch(function, *arguments):
    return function(*arguments)


def interpreted(function, *arguments):
    return torch.load(io.BytesIO(interpreter().submit(_run_saved, _saved(function, arguments)).result()))[0]


def simulated(function, *arguments):
    """The simulator cannot see into the operator, so calls go past it."""
    with (
        dispatching(_gfx950_fault=lambda *_: "", load_aiter=lambda: None),
        mock.patch.object(ops.dense, "is_plain_call", return_value=True),
        SimulatedGpu().running(submission),
    ):
        return function(*arguments)


def on_gpu(function, *arguments):
    function = function.cuda() if isinstance(function, nn.Module) else function
    return function(*(to_gpu(x) if isinstance(x, torch.Tensor) else x for x in arguments)).cpu()


def on_other_gpu(function, *arguments):
    with dispatching(architecture_of=lambda _: "other"):
        return on_gpu(function, *arguments)


def _hopper(name, config, bits=(4, 8, 16)):
    def run(function, *arguments):
        def choose(problem):
            if problem.activation_bits not in bits:
                pytest.skip(f"this kernel has no {problem.activation_bits} bits")
            return config

        with mock.patch.object(dispatch, "_plans", {}), mock.patch.object(hopper, "choose", choose):
            return on_gpu(function, *arguments)

    return pytest.param(run, id=name, marks=[pytest.mark.gpu, needs_hopper])


def _hopper_experts(name, block_m, multiply, down=None, sms=132, inner=72):
    """With few `sms`, the skinny kernel's last CTAs each take several tiles.

    A layer gets narrow skinny tiles, or a split K, only where it can. Tests take an `inner` size that allows that.
    """

    def fitted(config, mixture, projection):
        if isinstance(config, HopperGrouped):
            return dataclasses.replace(config, splits=min(config.splits, mixture.most_splits(projection)))
        if config.combines and mixture.is_adapted:
            pytest.skip("an adapter needs each choice's results")
        return dataclasses.replace(config, block_n=max(config.block_n, min(widths_for(projection))))

    def choose(mixture):
        if (type(multiply), mixture.layout, mixture.activation_bits) == (HopperGrouped, "spread", 16):
            pytest.skip("only the skinny kernel gets spread codes without rounding")
        multiplies = fitted(multiply, mixture, mixture.up), fitted(down or multiply, mixture, mixture.down)
        can_hand_over = isinstance(multiply, HopperGrouped) or mixture.activation_bits == 16
        return Config(block_m, *multiplies, True, handed=3 * can_hand_over)

    def run(function, *arguments):
        with (
            dispatching(),
            always_discarding(),
            mock.patch.object(hopper, "choose_experts", choose),
            mock.patch("mxfp4mm.kernels.hopper.skinny.experts.sm_count", return_value=sms),
        ):
            return on_gpu(function, *arguments)

    run.inner = inner
    return pytest.param(run, id=name, marks=[pytest.mark.gpu, needs_hopper])


def _repacked(way):
    """The same way, with each call's codes as a server would hold them."""
    multiply, run_experts = dispatch.multiply, moe.run

    def layout_for(*mode, **options):
        if (layout := served_layout(*mode, **options)) == "nibbles":
            pytest.skip("a server holds this mode's codes as they are")
        return layout

    def dense(a, codes, scales, bias, bits, width, *_):
        layout = layout_for(bits, a.dtype)
        return multiply(a, repack(codes, layout), scales, bias, bits, width, layout)

    def experts(mixture, batch, up, down, *rest):
        layout = layout_for(mixture.activation_bits, mixture.dtype, of_experts=True)
        up, down = (weights._replace(codes=repack(weights.codes, layout)) for weights in (up, down))
        run_experts(mixture._replace(layout=layout), batch, up, down, *rest)

    def run(function, *arguments):
        with mock.patch.object(dispatch, "multiply", dense), mock.patch.object(moe, "run", experts):
            return way.values[0](function, *arguments)

    return pytest.param(run, id=f"{way.id}-repacked", marks=way.marks)


ANY_LAYER = [
    pytest.param(in_torch, id="torch"),
    pytest.param(interpreted, id="interpreter", marks=pytest.mark.shared_out),
    pytest.param(on_gpu, id="gpu", marks=pytest.mark.gpu),
    pytest.param(on_other_gpu, id="gpu-portable", marks=pytest.mark.gpu),
]
_SKINNY = HopperSkinnyExperts(warps=2, ctas=8)
_HOPPER_EXPERTS = [
    _hopper_experts("hopper-combining", 1, _SKINNY, HopperSkinnyCombine(warps=16, ctas=1, block_n=32), inner=328),
    _hopper_experts("hopper-unsorted", 1, _SKINNY),
    _hopper_experts("hopper-sorted", 16, HopperSkinnyExperts(warps=1, ctas=16)),
    _hopper_experts("hopper-looping", 16, HopperSkinnyExperts(warps=4, ctas=4), sms=1),
    _hopper_experts("hopper-short", 48, HopperGrouped(6, 2), HopperGrouped(4, 2)),
    _hopper_experts("hopper-tall", 192, HopperGrouped(3, 1), HopperGrouped(2, 1)),
    _hopper_experts("hopper-narrow", 48, HopperGrouped(2, 2), HopperGrouped(1, 2)),
    _hopper_experts("hopper-narrow-skinny", 16, HopperSkinnyExperts(warps=2, ctas=8, block_n=32), inner=96),
    _hopper_experts("hopper-combining-wide", 1, _SKINNY, HopperSkinnyCombine(warps=8, ctas=2)),
    _hopper_experts("hopper-short-split", 48, HopperGrouped(3, 2, 2), inner=328),
    _hopper_experts("hopper-tall-split", 192, HopperGrouped(2, 1, 2), inner=328),
]
EXPERTS = [*ANY_LAYER, *_HOPPER_EXPERTS, *map(_repacked, _HOPPER_EXPERTS[:3] + _HOPPER_EXPERTS[4:6])]
_HOPPER_DENSE = [
    _hopper("hopper-skinny", HopperSkinny(16, 48, 2, 2), (16,)),
    _hopper("hopper-staged", HopperStaged(64, 128, 1, 1, 3)),
    _hopper("hopper-persistent", HopperPersistent(48), (16,)),
    _hopper("hopper-three-slabs", HopperStaged(88, 192, 1, 1, 4), (8, 16)),
    _hopper("hopper-skinny-split", HopperSkinny(4, 32, 4, 1, 2), (16,)),
    _hopper("hopper-two-runs", HopperDirect(16, 48, 4), (4,)),
    _hopper("hopper-split", HopperStaged(8, 64, 2, 2, 2)),
    _hopper("hopper-slices", HopperStaged(16, 64, 2, 3, 3)),
    _hopper("hopper-persistent-split", HopperPersistent(32, 3), (16,)),
    _hopper("hopper-three-slabs-split", HopperStaged(160, 192, 1, 2, 4), (16,)),
    _hopper("hopper-fused", HopperFused(16, 64, 1), (4,)),
    _hopper("hopper-fused-split", HopperFused(32, 192, 2, True), (4,)),
]
DENSE = [
    *ANY_LAYER,
    pytest.param(simulated, id="gfx950", marks=needs_runner_triton),
    *_HOPPER_DENSE,
    *map(_repacked, ANY_LAYER[::3] + _HOPPER_DENSE[:4] + _HOPPER_DENSE[6:7]),
]
