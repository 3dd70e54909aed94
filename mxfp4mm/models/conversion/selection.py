"""Which of a model's layers are packed. `convert`, `from_pretrained` and `mxfp4mm quantize` all ask here."""

import collections
import re
import warnings
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any, cast

from torch import Tensor, nn

from ...experts import Experts
from ...formats import largest_of
from ...linear import Linear
from . import dense_experts
from .weight_readers import weights_read_by

# Engines multiply by each of these groups of siblings at once.
FUSED_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("gate_proj", "up_proj"), ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"), ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a"),
)  # fmt: skip


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern names whole parts of a dotted name: "mlp" matches "layers.0.mlp.up"."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def fused_with(name: str) -> list[str]:
    """The names that `name`'s group of siblings would have, its own among them."""
    parent, dot, last = name.rpartition(".")
    return [parent + dot + sibling for sibling in next((group for group in FUSED_SIBLINGS if last in group), (last,))]


def shared_largest(packed: Collection[str], weights_of: Callable[[str], Iterable[Tensor]]) -> dict[str, float]:
    """The largest weight of each fused layer and its siblings, which must share NVFP4's tensor scale in vLLM."""
    largest: dict[str, float] = {}
    for siblings in {tuple(sibling for sibling in fused_with(name) if sibling in packed) for name in packed}:
        if len(siblings) > 1:
            weights = (weight for name in siblings for weight in weights_of(name) if not weight.is_meta)
            largest |= dict.fromkeys(siblings, max((float(largest_of(weight)) for weight in weights), default=0))
    return largest


def _kind_of(module: nn.Module, parent: nn.Module) -> str:
    """ "linear", "conv1d", "experts", or "" for a module that we have no layer for."""
    # A subclass may do more than multiply, and torch's encoder layer reads `.weight` itself.
    if type(module) is nn.Linear:
        return "" if isinstance(parent, nn.TransformerEncoderLayer) else "linear"
    if (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return "conv1d"
    return "experts" if dense_experts.holds_experts(module) else ""


def _adapter_modules(model: nn.Module) -> set[nn.Module]:
    """What peft has added to `model`, and trains."""
    parts = (
        part
        for module in model.modules()
        for name, part in module.named_children()
        if name in (*getattr(module, "adapter_layer_names", ()), "prompt_encoder", "modules_to_save")
    )
    return {module for part in parts for module in part.modules()}


def kinds_in(model: nn.Module) -> dict[str, str]:
    """The kind of each module that has one, by every name that it has. An adapter's own layers have none."""
    modules, adapters = dict(model.named_modules(remove_duplicate=False)), _adapter_modules(model)
    kinds = {name: _kind_of(module, modules[name.rpartition(".")[0]]) for name, module in modules.items() if name}
    return {name: kind for name, kind in kinds.items() if kind and modules[name] not in adapters}


def _skip_patterns(model: nn.Module, skip: str | Iterable[str]) -> list[str]:
    patterns = [skip] if isinstance(skip, str) else list(skip)
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name, _ in model.named_modules(remove_duplicate=False)):
            raise ValueError(f"skip: {pattern!r} matches no module of the model")
    return patterns


def _is_transformers_model(module: nn.Module) -> bool:
    return hasattr(type(module), "get_output_embeddings")


def _dense_in_transformers(model: Any) -> set[nn.Module]:
    """Heads, the towers beside a language model, what is tied or wanted in fp32, and what no format can hold."""
    body = set(model.base_model.modules())
    if (text := model.config.get_text_config()) is not model.config:
        readers = (module for module in body if _is_transformers_model(module) and module.config is text)
        body = {module for reader in readers for module in reader.modules()} or body
    ties = getattr(model, "all_tied_weights_keys", {})
    tied = {key.rpartition(".")[0] for key in (*ties, *ties.values())}
    in_fp32 = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    return {model.get_output_embeddings()} | {
        module
        for name, module in model.named_modules(remove_duplicate=False)
        if module not in body
        or name in tied
        or matches(name, in_fp32)
        or matches(name, ["indexer"])  # It is sparse attention's router, and vLLM reads it only dense.
        or getattr(module, "in_features", 0) % 32
        or name.endswith("weight")  # transformers takes such a name for a tensor's, and then misses the codes.
    }


def _always_dense(model: nn.Module) -> set[nn.Module]:
    dense: set[nn.Module] = set()
    embedded = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for module in model.modules():
        if _is_transformers_model(module):
            dense |= _dense_in_transformers(module)
        if module._parameters.get("weight") in embedded:
            dense.add(module)
        if "experts" in module._modules:
            routers = (child for name, child in module.named_children() if re.search("(gate|router)$", name))
            dense.update(part for router in routers for part in router.modules())
        if paths := weights_read_by(cast(Any, type(module))):
            children = dict(module.named_modules(remove_duplicate=False))
            read = (name for name in children if any(fnmatchcase(name, path) for path in paths))
            names = {sibling for name in read for sibling in fused_with(name)} & children.keys()
            dense.update(part for name in names for part in children[name].modules())  # peft wraps a layer.
    return dense


def select(
    model: nn.Module, skip: str | Iterable[str], experts_only: bool | None, kinds_left: Iterable[str] = ()
) -> dict[str, str]:
    """The kind of each layer to pack, by every name that it has. With `experts_only` None, a mixture's experts."""
    patterns, modules = _skip_patterns(model, skip), dict(model.named_modules(remove_duplicate=False))
    skipped = {module for name, module in modules.items() if patterns and matches(name, patterns)}
    dense, kinds = _always_dense(model) | skipped, kinds_in(model)
    layers = {name: kind for name, kind in kinds.items() if modules[name] not in dense and kind not in kinds_left}
    packed = [name for name, module in modules.items() if isinstance(module, Linear | Experts)]

    def is_expert(name: str) -> bool:
        return kinds.get(name) == "experts" or isinstance(modules[name], Experts) or matches(name, ["experts"])

    if experts_only and not any(map(is_expert, (*kinds, *packed))):
        raise ValueError("experts_only: the model holds none of the kinds of experts that we pack")
    if experts_only or (experts_only is None and any(map(is_expert, (*layers, *packed)))):
        return {name: kind for name, kind in layers.items() if is_expert(name)}
    if not layers and not packed and not skipped:
        raise ValueError("the model holds no torch.nn.Linear, Conv1D or experts that can be packed")
    return layers


def warn_if_mostly_dense(caller: str, model: nn.Module) -> None:
    """Only weights of a kind that we have no layer for count, and embeddings do not."""
    dense: collections.Counter[str] = collections.Counter()
    packed, kinds = 0, kinds_in(model)
    for name, module in model.named_modules():
        if isinstance(module, Linear | Experts):
            packed += sum(2 * buffer.numel() for key, buffer in module.named_buffers() if key.endswith("codes"))
        elif not isinstance(module, nn.Embedding) and name not in kinds:
            dense[type(module).__name__] += sum(p.numel() for p in module.parameters(recurse=False) if p.dim() > 1)
    if dense.total() > packed:
        share, holder = dense.total() / (dense.total() + packed), dense.most_common(1)[0][0]
        warnings.warn(f"mxfp4mm.{caller} left {share:.0%} of the weights dense, most in {holder}", stacklevel=3)
