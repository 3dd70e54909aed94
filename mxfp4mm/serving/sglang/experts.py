"""SGLang's method for a rank's experts of gpt-oss. SGLang routes, gives each rank its own ids, and adds the ranks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_parallel, get_schedule, get_server_args
from torch import Tensor, nn

from ...experts import pack_experts
from ...formats import row_major
from ...kernels.common.base import cdiv
from ...kernels.common.scales import scale_shape
from ...kernels.moe.gate import Gate
from ...kernels.moe.problem import Mixture, Weights
from ..layers import ExpertLayer, run_experts
from ..report import Report
from ..trials import experts_trials
from ..warmup import warm_up

_PROJECTIONS = ("w13", "w2")


def _weights(layer: Any, name: str) -> Weights:
    return Weights(*(getattr(layer, f"{name}_weight{part}").data for part in ("", "_scale", "_bias")))


def _pack(codes: Tensor, scales: Tensor) -> None:
    packed = pack_experts(codes, scales[..., : codes.shape[2] // 16])
    codes[:], scales[:] = packed


def _unpack(codes: Tensor, scales: Tensor) -> None:
    codes[:], scales[..., : codes.shape[2] // 16] = row_major(codes, scales, codes.shape[1], 2 * codes.shape[2])


class Mxfp4mmMoEMethod(FusedMoEMethodBase):
    """The parameters have their packed shapes from the start, and are shuffled in place, so graphs stay valid."""

    def __init__(self, activation_bits: int, report: Report, writes_report: bool) -> None:
        self.activation_bits, self.report, self.writes_report = activation_bits, report, writes_report
        self.is_packed = False

    def _loading(self, layer: Any, name: str, load: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """Some of SGLang's ways to update weights tell a method neither before nor after."""
        if not self.is_packed:
            return load(*arguments, **options)
        _unpack(*_weights(layer, name)[:2])
        try:
            load(*arguments, **options)
        finally:
            _pack(*_weights(layer, name)[:2])

    def create_weights(self, layer: Any, num_experts: int, params_dtype: torch.dtype, **sizes: Any) -> None:
        """The model's loader gives a rank whole groups of 32, and fills each parameter from its corner."""
        config, schedule = layer.moe_runner_config, get_schedule()
        tokens = max(schedule.chunked_prefill_size or 0, schedule.max_prefill_tokens)
        limit = config.gemm1_clamp_limit
        self.longest = Mixture(
            tokens=tokens,
            top_k=config.top_k,
            experts=num_experts,
            all_experts=config.num_experts,
            hidden=layer.hidden_size_unpadded,
            inner=32 * cdiv(sizes["intermediate_size_per_partition"], 32),
            gate=Gate(alpha=config.gemm1_alpha, gate_limit=limit, up_limit=limit, up_offset=1),
            interleaved=True,
            activation_bits=self.activation_bits,
            dtype=params_dtype,
            id_type=torch.int32,
            up_bias_type=params_dtype,
            down_bias_type=params_dtype,
        )
        for name, p in zip(_PROJECTIONS, (self.longest.up, self.longest.down), strict=True):
            shapes = {"": (p.n, p.k // 2), "_scale": (p.n, scale_shape(p.n, p.k, "mxfp4")[1]), "_bias": (p.width,)}
            for part, shape in shapes.items():
                zeros = torch.zeros((num_experts, *shape), dtype=params_dtype if part == "_bias" else torch.uint8)
                layer.register_parameter(f"{name}_weight{part}", parameter := nn.Parameter(zeros, requires_grad=False))
                vars(parameter)["weight_loader"] = functools.partial(self._loading, layer, name, sizes["weight_loader"])

    def create_moe_runner(self, layer: Any, config: Any) -> None:
        """Without one, SGLang hands us the plain top-k."""

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.is_packed:
            return
        for name in _PROJECTIONS:
            _pack(*_weights(layer, name)[:2])
        self.is_packed = True
        if self.writes_report:
            self.report.write()
        local_ranks = cdiv(get_parallel().tp_size, get_server_args().nnodes)
        self.report.warmed("experts", warm_up(layer.w2_weight.device, experts_trials, self.longest, local_ranks))

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        x, routed = dispatch_output.hidden_states[:, : self.longest.hidden], dispatch_output.topk_output
        experts = ExpertLayer(self.longest, *(_weights(layer, name) for name in _PROJECTIONS))
        out = x.new_empty(x.shape)
        run_experts(experts, x, routed.topk_ids, routed.topk_weights, out)
        return StandardCombineInput(hidden_states=out)
