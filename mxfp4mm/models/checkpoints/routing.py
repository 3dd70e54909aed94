"""Which of a model's tensors each weight of a checkpoint becomes."""

import collections
import re
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers.base import SequentialLlama4TextExperts

from ..conversion.dense_experts import holds_experts, projections
from .stored import Packed, Stack, Stored

ONE_EXPERT = re.compile(r"(?P<owner>.*\bexperts)\.(?P<index>\d+)\.(?P<part>\w+\.(?:weight|bias))")
_ACTIVATION_SCALE = re.compile(
    r"([._](input|input_global|output|activation)|\.(q|k|v|kv|prob|prob_output))_(scale|zero_point)$"
)
_FUSED = {
    "gate_up_proj": (["gate_up_proj.weight"], ["gate_proj.weight", "up_proj.weight"]),
    "gate_up_proj_bias": (["gate_up_proj.bias"], ["gate_proj.bias", "up_proj.bias"]),
    "up_proj": (["up_proj.weight"],),
    "up_proj_bias": (["up_proj.bias"],),
    "down_proj": (["down_proj.weight"],),
    "down_proj_bias": (["down_proj.bias"],),
}


class Router:
    """transformers' own renaming of keys, for `model` as it stands."""

    def __init__(self, model: Any, key_mapping: dict[str, str] | None) -> None:
        steps = get_model_conversion_mapping(model, key_mapping)
        self._steps = [[step for step in steps if isinstance(step, kind)] for kind in (WeightRenaming, WeightConverter)]
        self._transposed = {
            pattern
            for converter in self._steps[1]
            if any(isinstance(step, Transpose) and step.check_dims for step in converter.operations)
            for pattern in converter.source_patterns
        }
        self._prefix, self.wanted = model.base_model_prefix, model.state_dict()
        self._modules = {f"{name}.": module for name, module in model.named_modules(remove_duplicate=False)}

    def _among(self, key: str, wanted: dict[str, Any]) -> str | None:
        as_it_is: list[list] = [[], []]
        for steps in (self._steps, as_it_is):
            if (renamed := rename_source_key(key, *steps, self._prefix, wanted)[0]) in wanted:
                return renamed
        return None

    def target(self, key: str) -> str | None:
        return self._among(key, self.wanted)

    def rearranges(self, key: str) -> bool:
        """Whether transformers stacks, joins or splits this tensor as it loads it."""
        return rename_source_key(key, *self._steps)[1] is not None

    def transposes_misfits(self, key: str) -> bool:
        """Whether transformers transposes this tensor unless it has the dense weight's shape."""
        return bool(self._transposed) and rename_source_key(key, *self._steps)[1] in self._transposed

    def experts(self, owner: str) -> str:
        """The model's name for the fused experts that a checkpoint calls `owner`, or ""."""
        return (self.target(f"{owner}.down_proj") or "").rpartition(".")[0]

    def owner(self, stem: str) -> str:
        """The model's name for the module that a checkpoint calls `stem`, or ""."""
        return (self._among(f"{stem}.", self._modules) or "").removesuffix(".")


def _experts_one_by_one(weights: dict[str, Stored]) -> dict[str, dict[str, int]]:
    """For each layer's key, the number of experts that have each part. A gap would shift the later ones."""
    found: dict[str, dict[str, set[int]]] = collections.defaultdict(lambda: collections.defaultdict(set))
    for match in filter(None, map(ONE_EXPERT.fullmatch, weights)):
        found[match["owner"]][match["part"]].add(int(match["index"]))
    counts = {owner: 1 + max(map(max, parts.values())) for owner, parts in found.items()}
    for owner, parts in found.items():
        for part, indices in parts.items():
            if lacking := set(range(counts[owner])) - indices:
                raise ValueError(f"the checkpoint lacks tensors: {owner}.{min(lacking)}.{part}")
    return {owner: dict.fromkeys(parts, counts[owner]) for owner, parts in found.items()}


def _are_llama_4s(model: Any, name: str) -> bool:
    """Its experts weight their inputs, so `Experts` cannot serve them."""
    return type(model.get_submodule(name)).__name__ == "Llama4TextExperts"


def _take_apart(model: Any, weights: dict[str, Stored], router: Router) -> None:
    for key, weight in list(weights.items()):
        owner, _dot, fused = key.rpartition(".")
        if isinstance(weight, Packed) and weight.codes.dim() == 3 and _are_llama_4s(model, router.experts(owner)):
            names = _FUSED[fused][-1]
            del weights[key]
            for index, whole in enumerate(zip(*weight.parts, strict=True)):
                for name, *parts in zip(names, *(each.chunk(len(names)) for each in whole), strict=True):
                    weights[f"{owner}.{index}.{name}"] = Packed(tuple(parts))


def gather_experts(model: Any, weights: dict[str, Stored], router: Router) -> None:
    """Where transformers has no rule for experts that are stored one by one, stack them, or split the model's."""
    _take_apart(model, weights, router)
    for owner, parts in _experts_one_by_one(weights).items():
        if not (name := router.experts(owner)) or router.target(f"{owner}.0.{next(iter(parts))}"):
            continue
        if _are_llama_4s(model, name):
            with torch.device("meta"):
                model.set_submodule(name, SequentialLlama4TextExperts(model.config.get_text_config()))
        elif holds_experts(module := model.get_submodule(name)):
            for fused in (each + suffix for each in projections(module) for suffix in ("", "_bias")):
                if names := next((names for names in _FUSED[fused] if parts.keys() >= set(names)), None):
                    experts = [[weights.pop(f"{owner}.{i}.{part}") for part in names] for i in range(parts[names[0]])]
                    weights[f"{owner}.{fused}"] = Stack(experts, interleaved=not module.is_concatenated)
    router.wanted = model.state_dict()


def is_redundant(key: str, stored: Stored) -> bool:
    """Whether a tensor that the model has no place for says nothing: a repeated shape, or zero points of zero."""
    is_zero = key.endswith("_zero_point") and isinstance(stored, Tensor) and not stored.float().any()
    return is_zero or key.endswith("_shape")


def rounds_activations(key: str) -> bool:
    """Whether it only says how to round activations, or the cache of keys and values."""
    return bool(_ACTIVATION_SCALE.search(key))
