"""vLLM's method for a rank's experts. vLLM routes, exchanges tokens, adds the ranks, and runs the shared experts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.utils import move_parameter, replace_parameter

from ...kernels.common.base import cdiv
from ...kernels.common.repacking import served_layout
from ...kernels.common.rows import FP8_BLOCK
from ...kernels.moe.problem import Mixture
from ...schemes import MODELOPT, Naming
from .. import nvfp4
from ..packing import pack_weights
from ..report import Report
from ..trials import experts_trials
from .gates import gate_of
from .kernel import BatchedExperts, StandardExperts
from .linear import take_row_scales

_PROJECTIONS = ("w13", "w2")


def _padding_first(load: Callable[..., Any], whole_size: int) -> Callable[..., Any]:
    """vLLM cuts weights at a rank's padded share, but a bias at its unpadded one. So the bias is padded to match."""

    @functools.wraps(load)
    def padded(param: Tensor, loaded_weight: Tensor, *rest: Any, **options: Any) -> Any:
        if loaded_weight.dim() == 1:  # gpt-oss's come cut already, for all experts at once.
            loaded_weight = pad(loaded_weight, (0, whole_size - len(loaded_weight)))
        return load(param, loaded_weight, *rest, **options)

    return padded


def _gate_and_up_apart(load: Callable[..., Any], ranks: int) -> Callable[..., Any]:
    """Llama 4's scales come for all experts at once, and vLLM would give the first ranks only the gate's."""

    @functools.wraps(load)
    def halved(param: Tensor, loaded_weight: Tensor, *rest: Any, **options: Any) -> Any:
        if loaded_weight.dim() < 3 or loaded_weight.shape[1] != ranks * param.shape[1]:
            return load(param, loaded_weight, *rest, **options)
        gate, up = loaded_weight.chunk(2, 1)
        load(param, gate, *rest, **options | {"shard_id": "w1"})
        return load(param, up, *rest, **options | {"shard_id": "w3"})

    return halved


class Mxfp4mmMoEMethod(Mxfp4MoEMethod):
    """vLLM's own class makes and fills the row-major parameters. We shuffle them, each expert's by themselves."""

    supports_pre_processed_weights = False

    def __init__(self, moe: Any, naming: Naming, activation_bits: int, report: Report) -> None:
        with skip_checkpoint_backend_selection():
            super().__init__(moe)
        self.experts_cls = BatchedExperts if moe.use_batched_activation_format else StandardExperts
        self.naming, self.activation_bits, self.report = naming, activation_bits, report
        batch = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        self.most_tokens = (batch + moe.sp_size - 1) * moe.dp_size * moe.pcp_size
        self.is_dummy = get_current_vllm_config().load_config.load_format == "dummy"

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size: int, *rest: Any) -> tuple[int, int]:
        """A rank gets whole groups of 32, so the last may get fewer than the others."""
        hidden_size = FusedMoEMethodBase.maybe_roundup_sizes(self, hidden_size, intermediate_size, *rest)[0]
        self.moe.tp_shard_with_padding = intermediate_size % 32 != 0
        return 64 * cdiv(hidden_size, 64), 32 * cdiv(intermediate_size, 32)

    def create_weights(self, layer: Any, **options: Any) -> None:
        super().create_weights(layer, **options)
        self.layout = served_layout(self.activation_bits, options["params_dtype"], of_experts=True)
        for name in _PROJECTIONS:
            layer.register_parameter(f"{name}_{self.naming.codes}", layer._parameters.pop(f"{name}_weight"))
            if self.moe.has_bias:
                bias = getattr(layer, f"{name}_bias")
                bias.data = bias.data.to(options["params_dtype"])
        if self.moe.has_bias and self.moe.tp_shard_with_padding:
            whole_size = self.moe.tp_size * self.intermediate_size
            layer.w13_bias.weight_loader = _padding_first(layer.w13_bias.weight_loader, whole_size)

    @property
    def _sends_fp8(self) -> bool:
        moe = self.moe
        exchanges = moe.moe_parallel_config.use_all2all_kernels and not moe.use_ag_rs_all2all_kernels
        fits = self.activation_bits == 8 and self.hidden_size % FP8_BLOCK.value == 0
        return exchanges and fits and not moe.is_lora_enabled

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """It only tells the exchange what to send."""
        if self._sends_fp8:
            return FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[FP8_BLOCK.value] * 2)
        return FusedMoEQuantConfig.make(weight_dtype="mxfp4")

    def process_weights_after_loading(self, layer: Any) -> None:
        # Some models skip the tensors whose names they do not know. A later rank's share may be all padding.
        if not (self.is_dummy or self.moe.tp_rank or getattr(layer, f"w13_{self.naming.codes}").any()):
            raise ValueError(f"{layer.layer_name}: vLLM loaded no weights; its model does not read their names")
        for name, parts in zip(_PROJECTIONS, (self.moe.w13_num_shards, 1), strict=True):
            if self.naming.codes != "weight":  # LoRA looks for that name.
                move_parameter(layer, f"{name}_{self.naming.codes}", f"{name}_weight")
            codes, scales = getattr(layer, f"{name}_weight").data, getattr(layer, f"{name}_weight_scale").data
            row_scales = take_row_scales(layer, f"{name}_", self.naming, [codes.shape[1] // parts] * parts)
            codes, scales = pack_weights(self.layout, codes, scales, *row_scales)
            replace_parameter(layer, f"{name}_weight", codes)
            replace_parameter(layer, f"{name}_weight_scale", scales)
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        routing_tables = layer._expert_routing_tables()
        self.moe_kernel = make_moe_kernel(self.moe_quant_config, self.moe, self.experts_cls, routing_tables)
        self.moe_kernel.fused_experts.serve(layer, longest := self._longest(layer))
        self.report.warm_up("experts", layer.w2_weight.device, experts_trials, longest)

    def _longest(self, layer: Any) -> Mixture:
        moe, ours, dtype = self.moe, self.moe_kernel.fused_experts, layer.params_dtype
        capacity = ours.max_num_tokens * ours.num_dispatchers if moe.use_batched_activation_format else 0
        gate, interleaved = gate_of(moe)  # type: ignore[misc]
        is_local = capacity or layer.expert_map is not None
        return Mixture(
            tokens=capacity or self.most_tokens,
            top_k=layer.top_k,
            experts=self.num_experts,
            all_experts=moe.num_experts,
            hidden=self.hidden_size,
            inner=self.intermediate_size,
            gate=gate,
            interleaved=interleaved,
            activation_bits=self.activation_bits,
            dtype=dtype,
            id_type=torch.int32 if is_local else self.topk_indices_dtype,
            weight_type=None if capacity else torch.float32,
            up_bias_type=dtype if moe.has_bias else None,
            down_bias_type=dtype if moe.has_bias else None,
            capacity=capacity,
            is_fp8=self._sends_fp8,
            is_adapted=moe.is_lora_enabled,
            is_gated=moe.is_act_and_mul,
            format=self.naming.weight_format,
            layout=self.layout,
        )

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return super().topk_indices_dtype or torch.int32


class Nvfp4MoEMethod(Mxfp4mmMoEMethod):
    def maybe_roundup_sizes(self, *sizes: Any) -> tuple[int, int]:
        return FusedMoEMethodBase.maybe_roundup_sizes(self, *sizes)

    def create_weights(self, layer: Any, **options: Any) -> None:
        def parameter(kind: str, data: Tensor) -> nn.Parameter:
            made = nn.Parameter(data, requires_grad=False)
            vars(made).update(weight_loader=options["weight_loader"], quant_method=kind)
            return made

        super().create_weights(layer, **options)
        for name, parts in zip(_PROJECTIONS, ((self.moe.w13_num_shards,), ()), strict=True):
            *rows, half_k = getattr(layer, f"{name}_{self.naming.codes}").shape
            scales = torch.zeros((*rows, half_k // 8), dtype=torch.uint8).view(torch.float8_e4m3fn)
            setattr(layer, f"{name}_weight_scale", parameter("group", scales))
            nvfp4.add_scales(layer, f"{name}_", self.naming, (rows[0], *parts), functools.partial(parameter, "tensor"))


class ModelOptMoEMethod(Nvfp4MoEMethod):
    """vLLM's loader tells ModelOpt's checkpoints by the name of this class."""

    def create_weights(self, layer: Any, **options: Any) -> None:
        super().create_weights(layer, **options)
        if self.moe.is_act_and_mul:
            scales = layer.w13_weight_scale
            scales.weight_loader = _gate_and_up_apart(scales.weight_loader, self.moe.tp_size)

    def uses_weight_scale_2_pattern(self) -> bool:
        return True


def method_for_experts(moe: Any, naming: Naming, activation_bits: int, report: Report) -> Mxfp4mmMoEMethod:
    kind = ModelOptMoEMethod if naming == MODELOPT else Nvfp4MoEMethod if naming.tensor_scale else Mxfp4mmMoEMethod
    return kind(moe, naming, activation_bits, report)
