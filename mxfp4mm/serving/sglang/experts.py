"""SGLang's method for a rank's experts. SGLang routes, gives each rank its own ids, and adds the ranks."""

import functools
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from torch import Tensor, nn

from ...kernels.common.base import cdiv
from ...kernels.common.repacking import served_layout
from ...kernels.common.scales import VALUES_PER_SCALE
from ...kernels.moe.gate import Gate
from ...kernels.moe.problem import Mixture, Weights
from ...schemes import Naming
from .. import nvfp4
from ..layers import ExpertLayer, run_experts
from ..report import Report
from ..trials import experts_trials
from .weights import Held


def gate_of(config: Any) -> tuple[Gate, bool] | None:
    """The gate of a `MoeRunnerConfig`, and whether its rows are interleaved. None if there is no such gate."""
    alpha, limit, both_limit = config.gemm1_alpha, config.gemm1_clamp_limit, config.swiglu_limit
    match config.activation, config.is_gated, alpha, limit, both_limit, config.gemm1_beta:
        case "silu" | "gelu" | "gelu_tanh" | "relu2" as name, _, None, None, None, None:
            return Gate(name), False
        case "silu", True, None, None, _, None:
            return Gate(gate_limit=both_limit, up_limit=both_limit), False
        case "silu", True, None, _, None, None:
            return Gate(activation_limit=limit, up_limit=limit), False
        case "silu", True, _, _, None, None | 1 if alpha and limit:
            return Gate(alpha=alpha, gate_limit=limit, up_limit=limit, up_offset=1), config.gate_up_interleaved
        case "situ", True, _, _, None, None:
            return Gate(gate_cap=alpha or 4, up_cap=limit), False
    return None


class Mxfp4mmMoEMethod(FusedMoEMethodBase):
    def __init__(self, naming: Naming, scales: str, activation_bits: int, report: Report, most_tokens: int) -> None:
        self.naming, self.scales, self.activation_bits = naming, scales, activation_bits
        self.report, self.most_tokens = report, most_tokens

    def create_weights(self, layer: Any, num_experts: int, params_dtype: torch.dtype, **options: Any) -> None:
        """gpt-oss's loader gives a rank whole groups, and fills each parameter from its corner."""

        def parameter(kind: str, data: Tensor) -> nn.Parameter:
            made = nn.Parameter(data, requires_grad=False)
            vars(made).update(weight_loader=options["weight_loader"], quant_method=kind)
            return made

        config, naming, size = layer.moe_runner_config, self.naming, VALUES_PER_SCALE[self.naming.weight_format]
        hidden, inner = layer.hidden_size_unpadded, size * cdiv(options["intermediate_size_per_partition"], size)
        gate, interleaved = gate_of(config)  # type: ignore[misc]
        bias_type, self.held = params_dtype if layer.with_bias else None, []
        self.longest = Mixture(
            tokens=self.most_tokens,
            top_k=config.top_k,
            experts=num_experts,
            all_experts=config.num_experts,
            hidden=hidden,
            inner=inner,
            gate=gate,
            interleaved=interleaved,
            activation_bits=self.activation_bits,
            dtype=params_dtype,
            id_type=torch.int32,
            up_bias_type=bias_type,
            down_bias_type=bias_type,
            is_gated=config.is_gated,
            format=naming.weight_format,
            scale=float(config.routed_scaling_factor or 1),  # SGLang's blocks leave it to their kernel.
            layout=served_layout(self.activation_bits, params_dtype, of_experts=True),
        )
        for stem, widths, k in (("w13_", [inner] * (1 + config.is_gated), hidden), ("w2_", [hidden], inner)):
            rows = num_experts, sum(widths)
            for name, columns in ((naming.codes, k // 2), (self.scales, k // size)):
                layer.register_parameter(
                    stem + name, parameter("group", torch.zeros((*rows, columns), dtype=torch.uint8))
                )
            bias = parameter("", torch.zeros(rows, dtype=params_dtype)) if bias_type else None
            layer.register_parameter(f"{stem}weight_bias", bias)
            if naming.tensor_scale:
                nvfp4.add_scales(
                    layer, stem, naming, (num_experts, len(widths)), functools.partial(parameter, "tensor")
                )
            self.held.append(Held(layer, layer.layer_name, stem, naming, widths, self.longest.layout, self.scales))

    def create_moe_runner(self, layer: Any, config: Any) -> None:
        """Without one, SGLang hands us the plain top-k."""

    def process_weights_after_loading(self, layer: Any) -> None:
        for held in self.held:
            held.pack()
        self.report.warm_up("experts", self.held[0].codes.device, experts_trials, self.longest)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        """SGLang may offload the parameters and swap them, so they are looked up for each call."""
        names = self.naming.codes, self.scales, "weight_bias"
        up, down = (Weights(*(getattr(layer, stem + name) for name in names)) for stem in ("w13_", "w2_"))
        x, routed = dispatch_output.hidden_states[:, : self.longest.hidden], dispatch_output.topk_output
        out = x.new_empty(x.shape)
        run_experts(ExpertLayer(self.longest, up, down), x, routed.topk_ids, routed.topk_weights, out)
        return StandardCombineInput(hidden_states=out)
