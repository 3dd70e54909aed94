"""A model's tensors as the standard formats name and hold them."""

import collections
import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

from ... import schemes
from ...experts import Experts
from ...kernels.common.scales import VALUES_PER_SCALE
from ...linear import Linear
from ..conversion.dense_experts import holds_experts, projections
from ..conversion.marker import modes_in, usual_conversions
from ..conversion.selection import fused_with
from .routing import ONE_EXPERT, Router
from .stored import join, split


class Export:
    """`tensors` come a few at a time, so that the model is never held twice. `config` is known after the last."""

    def __init__(self, model: Any) -> None:
        self.model, self.modes = model, modes_in(model)
        with torch.device("meta"):
            self.twin = type(model)(copy.deepcopy(model.config))
        self.unties = isinstance(model.get_output_embeddings(), Linear)
        formats = {model.get_submodule(name).weight_format for name in self.modes}
        if len(formats) > 1:
            raise ValueError("the model has layers in both MXFP4 and NVFP4; use save_pretrained")
        self.weight_format = formats.pop()
        self.unused: dict[str, Tensor] = {}  # of the source, which are written as they are
        self._namer = copy.copy(self.twin)
        self._namer._weight_conversions = usual_conversions(model)  # once, since it walks the whole model

    def _of_layer(self, name: str, layer: Linear | Experts) -> dict[str, Tensor]:
        """Its weights, under the keys of the model's dense twin."""
        raise NotImplementedError

    def _renamed(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        return {key: tensor}

    def config(self) -> dict[str, Any]:
        raise NotImplementedError

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        state, ties = self.model.state_dict(), {} if self.unties else self.model.all_tied_weights_keys
        siblings: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)  # which a checkpoint may fuse
        for key, tensor in state.items():
            source = state.get(ties.get(key))
            if source is None or source.data_ptr() != tensor.data_ptr():
                siblings[".".join(key.split(".")[:-2])][key] = tensor
        for some in siblings.values():
            owners = {key: key.rpartition(".")[0] for key in some}
            part = {key: tensor for key, tensor in some.items() if owners[key] not in self.modes}
            for name in dict.fromkeys(owner for owner in owners.values() if owner in self.modes):
                layer = self.model.get_submodule(name)
                biases = {re.sub("_bias$", "_proj_bias", key): bias.detach() for key, bias in layer.named_parameters()}
                part |= {f"{name}.{key}": x for key, x in (self._of_layer(name, layer) | biases).items()}
            for key, tensor in revert_weight_conversion(self._namer, part).items():
                yield from self._renamed(key, tensor).items()
        yield from self.unused.items()

    def _require_whole_groups(self, name: str, *depths: int) -> None:
        size = VALUES_PER_SCALE[self.weight_format]
        if any(depth % size for depth in depths):
            raise ValueError(f"{name} has {depths} input features, but the format needs multiples of {size}; use skip")


class GptOss(Export):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if self.weight_format != "mxfp4":
            raise ValueError("gpt-oss's format holds MXFP4 alone; use save_pretrained")
        for name, _ in model.named_modules():
            if name.endswith(".experts") and name not in self.modes:
                raise ValueError(f"gpt-oss's format holds all experts in MXFP4, but {name} is dense")
        for name, bits in self.modes.items():
            if isinstance(layer := model.get_submodule(name), Linear):
                raise ValueError(
                    f"gpt-oss's format holds only experts in MXFP4, so {name} would be rounded and then stored dense; "
                    "pack only the experts, or use save_pretrained"
                )
            if bits != 16:
                raise ValueError(f"gpt-oss's format opens with 16-bit activations, not {bits}; use save_pretrained")
            self._require_whole_groups(name, layer.hidden_size, layer.intermediate_size)

    def _of_layer(self, name: str, layer: Any) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for projection, (codes, scales) in zip(("gate_up_proj", "down_proj"), layer.to_quantized(), strict=True):
            tensors |= {f"{projection}_blocks": codes.unflatten(-1, (-1, 16)), f"{projection}_scales": scales}
        return tensors

    def config(self) -> dict[str, Any]:
        dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        return {"quant_method": "mxfp4", "modules_to_not_convert": dense}


class CompressedTensors(Export):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        twin, self._modules = self.twin, dict(model.named_modules(remove_duplicate=False))
        self._targets: dict[int | None, set[str]] = collections.defaultdict(set)
        for name, bits in self.modes.items():
            self._require_like_its_siblings(name)
            self._targets[bits] |= {name, *self._stored_names(name, twin.get_submodule(name))}
        self._require_readable(twin)
        self._require_set_up_by_old_readers(twin)
        # transformers matches the model's names, and vLLM the checkpoint's.
        self._dense = {name for name, at in model.named_modules() if isinstance(at, nn.Linear)} - self.modes.keys()

    def _require_like_its_siblings(self, name: str) -> None:
        for sibling in fused_with(name):
            if sibling in self._modules and self.modes.get(sibling) != self.modes[name]:
                group = ", ".join(each.rpartition(".")[2] for each in fused_with(name))
                raise ValueError(
                    f"vLLM fuses {name} with {sibling}, so they must be alike: pack or skip all of {group}"
                )

    def _require_set_up_by_old_readers(self, twin: Any) -> None:
        """Those that unpack only after loading set the model up while its packed layers have no `weight`."""
        if hasattr(CompressedTensorsHfQuantizer, "serialized_names"):
            return
        layers = {layer: layer.weight for name in self.modes if type(layer := twin.get_submodule(name)) is nn.Linear}
        try:
            for layer in layers:
                del layer.weight
            twin.initialize_weights()
        except AttributeError:
            raise ValueError(
                f"transformers {transformers.__version__} cannot open a packed {twin.config.model_type}; upgrade it"
            ) from None
        finally:
            for layer, weight in layers.items():
                layer.weight = weight

    def _require_readable(self, twin: Any) -> None:
        """In this format, transformers can rearrange the weights of quantised experts, and no others."""
        experts = {name for name, module in self._modules.items() if isinstance(module, Experts)}
        others = {key: tensor for key, tensor in twin.state_dict().items() if key.rpartition(".")[0] not in experts}
        for name, module in self._modules.items():
            if type(module).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION:
                raise ValueError(f"transformers would take {name} apart, and not find its weights; use save_pretrained")
        router = Router(twin, None)

        def owner_of(key: str) -> nn.Module:
            return twin.get_submodule((router.target(key) or "").rpartition(".")[0])

        for key in revert_weight_conversion(self._namer, others):
            if key.endswith(".weight") and router.rearranges(key):
                cure = "quantise all the experts, or " if holds_experts(owner_of(key)) else ""
                raise ValueError(
                    f"transformers cannot read {twin.config.model_type}'s {key} from compressed-tensors; "
                    f"{cure}use save_pretrained"
                )

    def _stored_names(self, name: str, dense: Any) -> set[str]:
        """The targets that name the layer in the checkpoint. It is refused if the readers would not open it."""
        family, layer = self.model.config.model_type, self.model.get_submodule(name)
        if isinstance(layer, Linear):
            self._require_whole_groups(name, layer.in_features)
            if not isinstance(dense, nn.Linear):
                raise ValueError(
                    f"compressed-tensors cannot hold {family}'s {type(dense).__name__} layers, such as {name}; "
                    "use save_pretrained"
                )
        else:
            self._require_whole_groups(name, layer.hidden_size, layer.intermediate_size)
        keys = revert_weight_conversion(self._namer, {f"{name}.{key}": x for key, x in dense.state_dict().items()})
        if isinstance(layer, Experts) and not all(map(ONE_EXPERT.fullmatch, keys)):
            raise ValueError(
                f"transformers cannot read {family}'s experts from compressed-tensors, and would leave them random; "
                "use save_pretrained, or keep them dense with skip='experts'"
            )
        if isinstance(layer, Experts) and self.weight_format == "nvfp4":
            raise ValueError(
                f"transformers leaves out the tensor scales of NVFP4 experts, and would misread {name}; "
                "use MXFP4, or save_pretrained"
            )
        if not all(key.endswith((".weight", ".bias")) for key in keys):
            raise ValueError(f"compressed-tensors cannot name {family}'s {min(keys)}; use save_pretrained, or skip it")
        return set(map(_target, keys))

    def _of_layer(self, name: str, layer: Linear | Experts) -> dict[str, Tensor]:
        if isinstance(layer, Linear):
            return {"weight": join(*layer.to_quantized())}
        names = projections(self.twin.get_submodule(name))
        return {key: join(*quantized) for key, quantized in zip(names, layer.to_quantized(), strict=True)}

    def _renamed(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        if tensor.dim() != 2 or not key.endswith(".weight"):
            return {key: tensor}
        if tensor.dtype != torch.uint8:
            self._dense.add(_target(key))
            return {key: tensor}
        codes, scales, *row_scales = split(tensor, self.weight_format)
        tensors = {f"{key}_packed": codes, f"{key}_scale": scales}
        if row_scales and (row_scales[0] != row_scales[0][0]).any():
            raise ValueError(
                f"the rows of {key} have several tensor scales, which the format cannot hold; use save_pretrained"
            )
        return tensors | {f"{key}_global_scale": 1 / each[:1] for each in row_scales}

    def config(self) -> dict[str, Any]:
        unused = {_target(key) for key, x in self.unused.items() if x.dim() == 2 and key.endswith(".weight")}
        stacks = (key.rpartition(".")[0] for key, x in self.unused.items() if x.dim() == 3 and ".experts." in key)
        unused |= {_target(f"{owner}.0.any.weight") for owner in stacks}
        return schemes.compressed_tensors_config(self._targets, self._dense | unused, self.weight_format)


def _target(key: str) -> str:
    """compressed-tensors' name for the layer of `key`. One pattern stands for all of a layer's experts."""
    expert = ONE_EXPERT.fullmatch(key)
    return rf"re:{re.escape(expert['owner'])}\.\d+\..*" if expert else key.rpartition(".")[0]


def export_of(model: Any) -> Export:
    has_experts = any(isinstance(module, Experts) for module in model.modules())
    return (GptOss if model.config.model_type == "gpt_oss" and has_experts else CompressedTensors)(model)
