"""Which layers of a model become ours as it loads, and in what form transformers is handed each weight."""

import collections
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..conversion.replace import errors_named, kinds_in, matches, skip_patterns
from . import routing, stored
from .declared import Scheme
from .layers import Recipe
from .schemes import UnsupportedScheme

_OUR_SCALES = re.compile(r"(.*)\.(gate_up_)?scales")


@dataclass
class Later:
    """Stands in a state dict for a tensor that is made on its device, when transformers comes to it."""

    make: Callable[[Any], Tensor]

    def __getitem__(self, _: Any) -> "Later":
        return self

    def to(self, device: Any, dtype: torch.dtype | None) -> Tensor:
        tensor = self.make(device)
        return tensor.to(dtype) if tensor.itemsize > 1 else tensor  # A cast would change bytes.


def _layers_worth_converting(model: Any, skip: list[str], experts_only: bool) -> dict[str, str]:
    """All but the head, the routers, what is tied or wanted in fp32, and `skip`."""
    tied = (*model.all_tied_weights_keys, *model.all_tied_weights_keys.values())
    patterns = [*skip_patterns(model, skip), *(model._keep_in_fp32_modules or ())]
    patterns += model._keep_in_fp32_modules_strict or ()
    for name, module in model.named_modules():
        if isinstance(getattr(module, "experts", None), nn.Module):
            routers = (child for child, _ in module.named_children() if re.search("(gate|router)$", child))
            patterns += [f"{name}.{child}" for child in routers]
    body = set(model.base_model.modules()) - {model.get_output_embeddings()}
    kinds = {name: kind for name, kind in kinds_in(model).items() if kind == "experts" or not experts_only}
    if experts_only and not kinds:
        raise ValueError("experts_only: the model holds none of transformers' modules of experts")
    return {
        name: kind
        for name, kind in kinds.items()
        if model.get_submodule(name) in body and not matches(name, patterns) and f"{name}.weight" not in tied
    }


@dataclass
class Plan:
    """`weights` is the state dict that transformers loads. `draw_up` rewrites it, once the model's shape is known."""

    weights: dict[str, Any]
    scheme: Scheme
    skip: list[str] = field(default_factory=list)
    experts_only: bool = False
    key_mapping: dict[str, str] | None = None
    recipes: dict[str, Recipe] = field(default_factory=dict)
    is_ours: bool = False  # The files hold our layers' own state.
    is_dense: bool = False

    def __deepcopy__(self, _: Any) -> "Plan":
        return self  # transformers copies the config that holds it.

    def draw_up(self, model: Any) -> None:
        weights = stored.paired(self.weights, self.scheme.fp8_blocks, self.scheme.is_foreign)
        router = routing.Router(model, self.key_mapping)
        routing.gather_experts(model, weights, router)
        targets = {key: router.target(key) for key in weights}
        sources = collections.defaultdict(list)
        for key, target in targets.items():
            sources[(target or "").rpartition(".")[0]].append(key)

        layers = self._in_our_format(model, router)
        self.is_ours = bool(layers)
        self.is_dense = not layers and not any(map(stored.is_mxfp4, weights.values()))
        if self.is_dense:
            layers = self._to_quantize(model)
        elif self.skip or self.experts_only:
            raise ValueError("skip and experts_only are for a dense checkpoint, and this one is quantised already")
        elif not self.is_ours:
            layers = {
                name: kind
                for name, kind in kinds_in(model).items()
                if {stored.is_mxfp4(weights[key]) for key in sources[name] if not key.endswith("bias")} == {True}
            }
        for name, kind in layers.items():
            with errors_named(name, ValueError):
                names = [name, *(key.rpartition(".")[0] for key in sources[name][:1])]
                bits = self.scheme.bits_of(names, self.is_ours)
                self.recipes[name] = Recipe(model.get_submodule(name), kind, bits)
        self._hand_over(model, weights, targets)

    def _in_our_format(self, model: Any, router: routing.Router) -> dict[str, str]:
        stems = (found for key in self.weights if (found := _OUR_SCALES.fullmatch(key)))
        names = {router.owner(found[1]) for found in stems}
        return {name: kind for name, kind in kinds_in(model).items() if name in names}

    def _to_quantize(self, model: Any) -> dict[str, str]:
        if self.scheme.method == "fp8":
            raise UnsupportedScheme("the checkpoint is quantised by fp8, and none of its experts is MXFP4")
        if self.scheme.method:
            warnings.warn(
                f"the config says {self.scheme.method}, but no tensor is MXFP4, as after a merge; "
                "the weights are quantised as they load",
                stacklevel=2,
            )
        return _layers_worth_converting(model, self.skip, self.experts_only or self.scheme.holds_only_experts)

    def _hand_over(self, model: Any, weights: dict[str, stored.Stored], targets: dict[str, str | None]) -> None:
        self.weights.clear()
        widened = []
        for key, weight in weights.items():
            owner = (targets[key] or "").rpartition(".")[0]
            if not targets[key] and routing.is_harmless(key, weight):
                continue
            if isinstance(weight, Tensor):
                self.weights[key] = Later(weight.to) if self.is_ours and weight.itemsize == 1 else weight
            elif owner in self.recipes and stored.is_mxfp4(weight):
                self.weights[key] = Later(weight.rows)  # type: ignore[union-attr]
            else:
                by_rows = not isinstance(weight, stored.Fp8) and not key.endswith("bias")
                transposed = by_rows and getattr(model.get_submodule(owner), "is_transposed", False)
                self.weights[key] = Later(partial(_widened, weight, transposed))
                widened += [owner] * (bool(owner) and stored.is_mxfp4(weight))
        if widened:
            warnings.warn(
                f"{len(set(widened))} MXFP4 layers, such as {widened[0]}, are of a kind that we do not run packed, "
                "and are widened",
                stacklevel=2,
            )


def _widened(weight: stored.Stored, transposed: bool, device: Any) -> Tensor:
    values = stored.values(weight, device)
    return (values.mT if transposed else values).contiguous()
