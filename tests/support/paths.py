"""Every way in which `custom_kernel` can run. Each takes CPU tensors, and returns C on the CPU."""

import contextlib
import functools
import io
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from filelock import FileLock

from mxfp4mm import submission
from mxfp4mm.kernels import dispatch, hopper
from mxfp4mm.kernels.hopper import HopperDirect, HopperFused, HopperStaged
from mxfp4mm.kernels.moe import dispatch as moe

from .simulator.device import SimulatedGpu

HAS_GPU = torch.cuda.is_available()
ARCHITECTURE = submission.architecture_of(torch.device("cuda" if HAS_GPU else "cpu"))

needs_hopper = pytest.mark.skipif(ARCHITECTURE != "cuda:90", reason="needs an H100 or H200")
needs_runner_triton = pytest.mark.runner_triton


@contextlib.contextmanager
def dispatching(**replacements):
    """Dispatch afresh, with some of the submission's names replaced."""
    with (
        mock.patch.multiple(submission, _plans={}, _verdicts={}, _aiter_gpus=set(), **replacements),
        mock.patch.object(dispatch, "_plans", {}),
        mock.patch.object(moe, "plan_for", functools.cache(moe.plan_for.__wrapped__)),
    ):
        yield


def always_discarding():
    """Even a small layer's results are then dropped from L2, once they are added."""
    return mock.patch("mxfp4mm.kernels.moe.launches._DISCARDED_BYTES", range(2**32))


@contextlib.contextmanager
def card_with(multiprocessors):
    """For choices that depend on the card's size."""
    card = mock.Mock(multi_processor_count=multiprocessors)
    with mock.patch.multiple(torch.cuda, is_available=lambda: True, get_device_properties=lambda *_: card):
        yield


@contextlib.contextmanager
def room_on_the_gpu():
    """For a test that takes up to 18 GiB. The test processes take turns."""
    with FileLock(Path(tempfile.gettempdir()) / "mxfp4mm-large-test.lock"):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 18 * 2**30:
            pytest.skip("needs 18 GiB of free GPU memory")
        yield
        torch.cuda.empty_cache()


def _run_saved(saved):
    data = torch.load(io.BytesIO(saved))
    assert submission.plan_for(data[0], *data[3:]).path.endswith(("in the interpreter", "empty"))
    return submission.custom_kernel(data).view(torch.int16).numpy()


@functools.cache
def interpreter():
    """Triton reads its switch on import, so the interpreter needs a process of its own."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        pool.submit(int).result()
    return pool


def interpreted(data):
    saved = io.BytesIO()
    torch.save((data[0], None, None, data[3].view(torch.uint8), data[4].view(torch.uint8)), saved)
    return torch.from_numpy(interpreter().submit(_run_saved, saved.getvalue()).result()).view(torch.bfloat16)


def simulated(data, gpu=None, fault=""):
    """gfx950 without the first-contact check, so that a wrong kernel is not hidden by its fallback."""
    with (
        dispatching(_gfx950_fault=lambda *_: fault, load_aiter=lambda: None, _may_race=lambda _: False),
        (gpu or SimulatedGpu()).running(submission),
    ):
        return submission.custom_kernel(data)


def simulated_plain(data):
    """The plain Triton design with the hardware's conversion, which the race may pick."""
    config = submission.Portable(16, 64, 256, 4, 1, scaled_dot=True, hardware_conversion=True, bypass_l1=True)
    with mock.patch.object(submission, "choose_gfx950", return_value=config):
        return simulated(data)


def to_gpu(tensor):
    """`.cuda()` would lose the strides and the offset."""
    whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).cuda()
    if not whole.numel():
        return tensor.cuda()
    return whole.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def on_gpu(data, **replacements):
    with dispatching(**replacements) if replacements else contextlib.nullcontext():
        return submission.custom_kernel((to_gpu(data[0]), None, None, to_gpu(data[3]), to_gpu(data[4]))).cpu()


def _hopper(name, config):
    def run(data):
        with dispatching(), mock.patch.object(hopper, "choose", return_value=config):
            return on_gpu(data)

    return pytest.param(run, id=name, marks=[pytest.mark.gpu, needs_hopper])


PATHS = [
    pytest.param(submission.custom_kernel, id="torch"),
    pytest.param(interpreted, id="interpreter", marks=pytest.mark.shared_out),
    pytest.param(simulated, id="gfx950-native", marks=needs_runner_triton),
    pytest.param(functools.partial(simulated, fault="forced"), id="gfx950-portable", marks=needs_runner_triton),
    pytest.param(simulated_plain, id="gfx950-plain", marks=needs_runner_triton),
    pytest.param(on_gpu, id="gpu", marks=pytest.mark.gpu),
    pytest.param(
        functools.partial(on_gpu, architecture_of=lambda _: "other"), id="gpu-portable", marks=pytest.mark.gpu
    ),
    _hopper("hopper-direct", HopperDirect(16, 16, 8)),
    _hopper("hopper-two-runs", HopperDirect(8, 48, 8)),
    _hopper("hopper-fused", HopperFused(16, 128, 1)),
    _hopper("hopper-fused-split", HopperFused(32, 192, 2)),
    _hopper("hopper-staged", HopperStaged(64, 128, 1, 1, 3)),
    _hopper("hopper-split", HopperStaged(8, 64, 2, 2, 3)),
    _hopper("hopper-slices", HopperStaged(16, 64, 2, 3, 3)),
]
