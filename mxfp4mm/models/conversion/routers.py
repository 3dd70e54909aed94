"""Our top-k, for the softmax routers that stand beside our experts in transformers' blocks."""

import contextlib
import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ...experts import Experts
from ...kernels.moe.router import Routing, route
from ...ops import is_plain_call

Settings = tuple[int, bool]  # top_k, and whether the weights are renormalised


def _settings(router: Any) -> Settings:
    return router.top_k, bool(getattr(router, "norm_topk_prob", True))


def _top_k(logits: Tensor, settings: Settings, weight_type: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """The weights and the ids. Without a `weight_type`, the weights have that of the logits."""
    routing = Routing(settings[0], renormalize=settings[1])
    return route(routing, logits, id_type=torch.int64, weight_type=weight_type or logits.dtype)[::-1]


def _routed(router: Any, x: Tensor, weight_type: torch.dtype | None) -> tuple[Tensor, Tensor, Tensor]:
    logits = linear(x.reshape(-1, x.shape[-1]), router.weight, getattr(router, "bias", None))
    return logits, *_top_k(logits, _settings(router), weight_type)


@functools.cache
def _load_kernel(device: torch.device, dtype: torch.dtype, experts: int, *form: Any) -> None:
    _top_k(torch.zeros((1, experts), dtype=dtype, device=device), *form)


def forward(router: Any, probed: Settings, weight_type: torch.dtype | None, hidden_states: Tensor) -> Any:
    """Pickled models name this. Ours only serves graphs, since its launch can cost the host more than torch's few."""
    if is_plain_call(hidden_states):
        if not torch.cuda.is_current_stream_capturing():
            _load_kernel(hidden_states.device, hidden_states.dtype, len(router.weight), probed, weight_type)
        elif is_plain_call(hidden_states, *router.parameters()) and not router.training and _settings(router) == probed:
            return _routed(router, hidden_states, weight_type)
    return type(router).forward(router, hidden_states)


def _with_random_tensors(router: Any, dtype: torch.dtype) -> tuple[Any, Tensor]:
    """A copy on the CPU, and tokens for it."""
    twin, generator = copy.copy(router), torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(dtype)

    for kind in ("_parameters", "_buffers"):
        vars(twin)[kind] = {name: x if x is None else drawn(*x.shape) for name, x in getattr(router, kind).items()}
    twin.training, width = False, router.weight.shape[1]
    return twin, drawn(64, width) * (2 / width**0.5)


def _take(router: Any) -> None:
    """A router is told by what it computes, since each family has its own class. Any other raises an error."""
    twin, x = _with_random_tensors(router, torch.float32)
    torch.testing.assert_close(twin.forward(hidden_states=x), _routed(twin, x, None), rtol=1e-5, atol=1e-7)
    twin, x = _with_random_tensors(router, torch.bfloat16)
    logits, weights, _ = twin.forward(x)
    if logits.dtype == x.dtype and not Routing(router.top_k).fault(len(router.weight)):
        weight_type = None if weights.dtype == x.dtype else weights.dtype
        router.forward = functools.partial(forward, router, _settings(router), weight_type)


def take_routers(model: nn.Module) -> None:
    """They keep their classes and their tensors."""
    blocks = (block for block in model.modules() if isinstance(getattr(block, "experts", None), Experts))
    for child in (child for block in blocks for child in block.children()):
        if hasattr(child, "top_k") and "forward" not in vars(child) and not list(child.children()):
            with contextlib.suppress(Exception):  # Its code is foreign, and may fail on a probe in any way.
                _take(child)
