import zlib
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import torch
import triton

from .support.paths import HAS_GPU, PATHS

GOLDEN = Path(__file__).resolve().parents[2] / "shared" / "golden"

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")
# The tests run in several processes, whose thread pools would only fight.
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--runner-triton", choices=["only", "without"], help="which of the two passes of ./run test this is"
    )
    parser.addoption(
        "--third", type=int, choices=range(3), help="of the tests that are shared out, run only this third"
    )
    parser.addoption("--sanitize", action="store_true", help="run compute-sanitizer, and nothing else")
    parser.addoption("--every-form", action="store_true", help="check all forms of the kernels for spills; slow")
    parser.addoption("--every-family", action="store_true", help="try all of transformers' model types; slow")


def _is_in_third(item, third):
    """That does not depend on which other tests were chosen. What needs the runner's Triton cannot be shared out."""
    is_shared = item.get_closest_marker("shared_out") and not item.get_closest_marker("runner_triton")
    return not is_shared or zlib.crc32(item.nodeid.encode()) % 3 == third


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if bool(item.get_closest_marker("sanitize")) == config.getoption("sanitize")]
    if wanted := config.getoption("runner_triton"):
        items[:] = [item for item in items if bool(item.get_closest_marker("runner_triton")) == (wanted == "only")]
    if (third := config.getoption("third")) is not None:
        items[:] = [item for item in items if _is_in_third(item, third)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("runner_triton") and not triton.__version__.startswith("3.6."):
        pytest.skip("needs the runner's Triton 3.6, which ./run test brings")
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    torch.manual_seed(0)


@pytest.fixture(params=PATHS)
def multiply(request):
    """`custom_kernel`, on each of its paths."""
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def _golden(name):
    if not (GOLDEN / name).exists():
        pytest.skip(f"aiter's golden vectors are not in {GOLDEN}")
    with np.load(GOLDEN / name) as arrays:
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
    return {key: x.view(torch.bfloat16) if x.dtype == torch.uint16 else x for key, x in tensors.items()}


@pytest.fixture
def golden_quantiser():
    return _golden("quantiser.npz")


@pytest.fixture(params=["5x64x64", "16x192x320", "33x320x1024"])
def golden_gemm(request):
    return _golden(f"gemm_{request.param}.npz")
