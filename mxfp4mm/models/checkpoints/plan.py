"""Which layers of a model become ours as it loads, and in what form transformers is handed each weight."""

import collections
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import state
from ...schemes import UnsupportedScheme
from ..conversion.replace import errors_named
from ..conversion.selection import kinds_in, select, shared_largest
from . import routing, stored
from .declared import Scheme
from .layers import Recipe

_OUR_SCALES = re.compile(r"(.*)\.(gate_up_)?scales")
_SPARE_VALUES = 1 << 22


@dataclass
class Later:
    """Stands in a state dict for a tensor that is made on its device, when transformers comes to it."""

    make: Callable[[Any], Tensor]

    def __getitem__(self, _: Any) -> "Later":
        return self

    def to(self, device: Any, dtype: torch.dtype | None) -> Tensor:
        tensor = self.make(device)
        return tensor.to(dtype) if tensor.itemsize > 1 else tensor  # A cast would change bytes.


@dataclass
class Plan:
    """`weights` is the state dict that transformers loads. `draw_up` rewrites it, once the model's shape is known."""

    weights: dict[str, Any]
    scheme: Scheme
    skip: list[str] = field(default_factory=list)
    experts_only: bool | None = None
    weight_format: str | None = None  # for a dense checkpoint
    key_mapping: dict[str, str] | None = None
    recipes: dict[str, Recipe] = field(default_factory=dict)
    is_ours: bool = False  # The files hold our layers' own state.
    is_dense: bool = False

    def __deepcopy__(self, _: Any) -> "Plan":
        return self  # transformers copies the config that holds it.

    def draw_up(self, model: Any) -> None:
        router = routing.Router(model, self.key_mapping)
        settings = self._take_settings(router)
        weights = stored.paired(self.weights, self.scheme.fp8_blocks, self.scheme.is_foreign)
        routing.gather_experts(model, weights, router)
        targets = {key: router.target(key) for key in weights}
        sources = collections.defaultdict(list)
        for key, target in targets.items():
            sources[(target or "").rpartition(".")[0]].append(key)

        def stored_format(name: str) -> str:
            found = {stored.packed_format(weights[key]) for key in sources[name] if not key.endswith("bias")}
            return found.pop() if len(found) == 1 else ""

        def dense_weights(name: str) -> list[Any]:
            return [
                weights[key] for key in sources[name] if key.endswith("weight") and isinstance(weights[key], Tensor)
            ]

        layers = self._in_our_format(model, router)
        self.is_ours = bool(layers)
        self.is_dense = not layers and not any(map(stored.packed_format, weights.values()))
        if self.is_dense:
            layers = self._to_quantize(model)
        elif self.skip or self.experts_only or self.weight_format:
            raise ValueError(
                "weight_format, skip and experts_only are for a dense checkpoint, and this one is quantised already"
            )
        elif not self.is_ours:
            layers = {name: kind for name, kind in kinds_in(model).items() if stored_format(name)}
        largest = shared_largest(layers, dense_weights) if self.weight_format == "nvfp4" else {}
        for name, kind in layers.items():
            with errors_named(name, ValueError):
                names = [name, *(key.rpartition(".")[0] for key in sources[name][:1])]
                noted = state.decode_settings(settings[name]) if name in settings else {}
                weight_format = self.weight_format or noted.get("weight_format") or stored_format(name) or "mxfp4"
                bits = self.scheme.bits_of(names, self.is_ours, noted.get("activation_bits"), weight_format)
                self.recipes[name] = Recipe(model.get_submodule(name), kind, bits, weight_format, largest.get(name, 0))
                if name in settings:
                    self.recipes[name].blank().set_extra_state(settings[name])
        _require_enough_values(model, weights, targets)
        self._hand_over(model, weights, targets, router)

    def _take_settings(self, router: routing.Router) -> dict[str, Tensor]:
        """Remove what our layers' states hold beside their weights, and return the settings by the layers' names."""
        stems = (found[1] for key in self.weights if (found := _OUR_SCALES.fullmatch(key)))
        keys = {router.owner(stem): key for stem in stems if (key := f"{stem}.{state.SETTINGS}") in self.weights}
        for key in [key for key, tensor in self.weights.items() if state.is_placeholder(tensor)] if keys else ():
            if not state.is_placeholder(router.wanted.get(router.target(key))):  # or else it is the model's own flag
                del self.weights[key]
        return {name: self.weights.pop(key) for name, key in keys.items()}

    def _in_our_format(self, model: Any, router: routing.Router) -> dict[str, str]:
        stems = (found for key in self.weights if (found := _OUR_SCALES.fullmatch(key)))
        names = {router.owner(found[1]) for found in stems}
        return {name: kind for name, kind in kinds_in(model).items() if name in names}

    def _to_quantize(self, model: Any) -> dict[str, str]:
        if self.scheme.method == "fp8":
            raise UnsupportedScheme("the checkpoint is quantised by fp8, and none of its experts is MXFP4")
        if self.scheme.method:
            warnings.warn(
                f"the config says {self.scheme.method}, but no tensor is packed, as after a merge; "
                "the weights are quantised as they load",
                stacklevel=2,
            )
        return select(model, self.skip, True if self.scheme.holds_only_experts else self.experts_only)

    def _hand_over(
        self, model: Any, weights: dict[str, stored.Stored], targets: dict[str, str | None], router: routing.Router
    ) -> None:
        self.weights.clear()
        widened = []
        for key, weight in weights.items():
            owner = (targets[key] or "").rpartition(".")[0]
            if not targets[key] and (routing.is_redundant(key, weight) or routing.rounds_activations(key)):
                continue
            if isinstance(weight, Tensor):
                self.weights[key] = Later(weight.to) if self.is_ours and weight.itemsize == 1 else weight
            elif owner in self.recipes and stored.packed_format(weight):
                self.weights[key] = Later(partial(_rows, weight, router.transposes_misfits(key)))
            else:
                by_rows = not isinstance(weight, stored.Fp8) and not key.endswith("bias")
                transposed = by_rows and getattr(model.get_submodule(owner), "is_transposed", False)
                self.weights[key] = Later(partial(_widened, weight, transposed))
                widened += [owner] * bool(owner and stored.packed_format(weight))
        if widened:
            warnings.warn(
                f"{len(set(widened))} 4-bit layers, such as {widened[0]}, are of a kind that we do not run packed, "
                "and are widened",
                stacklevel=2,
            )


def _require_enough_values(model: Any, weights: dict[str, stored.Stored], targets: dict[str, str | None]) -> None:
    """transformers would allocate and draw all that a wrong config asks for, before it reports the tensors."""
    held: collections.Counter[str | None] = collections.Counter()
    for key, weight in weights.items():
        held[targets[key]] += stored.count(weight)
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    needed = {key: tensor for key, tensor in model.named_parameters() if key in held or key not in tied}
    # Our own layers' codes have two values to a byte.
    if sum(map(Tensor.numel, needed.values())) > 2 * held.total() + _SPARE_VALUES:
        key = max(needed, key=lambda key: needed[key].numel() - held[key])
        raise ValueError(
            f"config.json describes a far larger model than the weights: {key} is {list(needed[key].shape)}, "
            f"but the checkpoint has {held[key]:,} values for it"
        )


def _rows(weight: Any, will_be_transposed: bool, device: Any) -> Tensor:
    rows = weight.rows(device)
    return rows.mT if will_be_transposed else rows


def _widened(weight: stored.Stored, transposed: bool, device: Any) -> Tensor:
    values = stored.values(weight, device)
    return (values.mT if transposed else values).contiguous()
