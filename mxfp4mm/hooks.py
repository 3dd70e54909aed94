"""What becomes of a layer's hooks when another layer takes its place."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_CALL_HOOKS = (
    "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks", "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called", "_backward_pre_hooks", "_backward_hooks",
)  # fmt: skip
_STATE_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def _supplies_the_weight(hook: Any) -> bool:
    """torch's pruning, `weight_norm` and `spectral_norm`. Their work is in the weights that we round."""
    return type(getattr(hook, "hook", hook)).__module__.startswith("torch.nn.utils.")


def _run_pre_hooks(layer: nn.Module, x: Tensor) -> None:
    for key, hook in layer._forward_pre_hooks.items():
        hook(layer, (x.clone(),), *[{}] * (key in layer._forward_pre_hooks_with_kwargs))


class _Witness(TorchFunctionMode):
    """Notes the arguments of `linear`, and answers it with a ramp."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[Tensor, Tensor, Tensor | None]] = []

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        self.seen.append((input, weight.clone(), None if bias is None else bias.clone()))  # A hook may take them away.
        return _ramp(len(weight), input.dtype, input.device)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is nn.functional.linear else func)(*args, **(kwargs or {}))


def _ramp(width: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    return torch.linspace(-8, 8, width, device="cpu").to(device, dtype)[None]


def _is_ramp(x: Any, width: int) -> bool:
    return isinstance(x, Tensor) and (x.is_meta or torch.equal(x, _ramp(width, x.dtype, x.device)))


@torch.no_grad()
def weights_in_use(linear: nn.Linear) -> tuple[Tensor, Tensor | None]:
    """`.weight` and `.bias` may be stale or empty where a hook supplies them, so such a layer is called once."""
    if not linear._forward_pre_hooks and "forward" not in vars(linear):
        return linear.weight, linear.bias
    x = _ramp(linear.in_features, linear.weight.dtype, "cpu" if linear.weight.is_meta else linear.weight.device)
    try:
        _run_pre_hooks(linear, x)
        with _Witness() as witness:
            output = linear.forward(x)
    except Exception as error:
        raise ValueError(f"the layer has a hook, and calling it to see its weights failed: {error!r}") from error
    if len(witness.seen) != 1:
        raise ValueError(f"the layer's hooks or forward multiply {len(witness.seen)} times, so its weights are unclear")
    ((multiplied, weight, bias),) = witness.seen
    if not (_is_ramp(multiplied, linear.in_features) and _is_ramp(output, linear.out_features)):
        raise ValueError("the layer's forward was replaced by one that does more than multiply; leave it out with skip")
    return weight, bias


def require_plain_forward(layer: nn.Module) -> None:
    """For a layer that `weights_in_use` cannot look into."""
    if "forward" in vars(layer) and not hasattr(layer, "_hf_hook"):
        raise ValueError("the layer's forward was replaced, and that would be lost; leave it out with skip")
    if any(map(_supplies_the_weight, layer._forward_pre_hooks.values())):
        raise ValueError("the layer is pruned or normalised by a hook; make that permanent first, or use skip")


def carry_hooks(old: nn.Module, new: nn.Module, keep_handles: bool) -> None:
    """With `keep_handles` the two share their tables of hooks, so that a handle still removes its hook."""
    for name, part in old.named_modules():
        tables = (*_STATE_HOOKS, *_CALL_HOOKS) if name else _STATE_HOOKS
        if not all(_supplies_the_weight(hook) for table in tables for hook in getattr(part, table).values()):
            raise ValueError(f"a hook on the layer's {name or 'state dict'} would be lost; remove it, or use skip")
    for table in _CALL_HOOKS:
        hooks = getattr(old, table)
        kept = collections.OrderedDict((key, hook) for key, hook in hooks.items() if not _supplies_the_weight(hook))
        setattr(new, table, hooks if keep_handles and len(kept) == len(hooks) else kept)
    new._is_full_backward_hook = old._is_full_backward_hook
    if hasattr(old, "_hf_hook") and not getattr(old._hf_hook, "offload", False):  # It moves inputs between GPUs.
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, old._hf_hook)


@torch.no_grad()
def require_hooks_to_run(linear: nn.Linear) -> None:
    """A pre-hook that writes the weight would otherwise fail only once the dense one is gone."""
    try:
        if linear._forward_pre_hooks:
            _run_pre_hooks(linear, _ramp(linear.in_features, linear.weight.dtype, linear.weight.device))
    except Exception as error:
        raise ValueError(f"the layer has a hook that needs it dense; leave it out with skip ({error})") from error
