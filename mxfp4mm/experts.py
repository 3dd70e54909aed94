"""A mixture of experts with MXFP4 or NVFP4 weights."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from . import ops, state
from .formats import Quantized, dequantize, format_of_rows, matching_bytes, pack, padded, padding, row_major
from .kernels.common.base import cdiv, require_tensor
from .kernels.common.problem import FLOAT_TYPES, require_activation_bits
from .kernels.common.scales import VALUES_PER_SCALE, require_format, scale_shape
from .kernels.moe.gate import NUMBERS, Gate
from .linear import as_activations, quantize_weight, require_features
from .ops import moe
from .ops.packed_weight import refuse_copy_for_training

GATES = ("silu", "gpt_oss")
MOST_EXPERTS = 2048
_ID_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def pack_experts(*quantized: Tensor) -> tuple[Tensor, Tensor]:
    """The stored form of row-major matrices [E, N, ...]."""
    parts = padded(matching_bytes(*quantized))
    weight, rows = pack(*(part.flatten(0, 1) for part in parts)), parts[0].shape[:2]
    return weight.codes.unflatten(0, rows), weight.scales[: rows.numel()].unflatten(0, rows).clone()


class Experts(nn.Module):
    """The experts of one layer, with frozen weights: both multiplies, the gate between them, and the weighted sum.

    `gate` is a `Gate`, "silu", or "gpt_oss", which alone takes `alpha` and `limit`. `interleaved` says that the gate's
    rows alternate with the others, as they do by default for "gpt_oss"; else they all come first. `total_experts` is
    the number that the router chooses from, where other ranks hold some; it only guides the choice of tiles.
    Unless they are `gated`, `gate_up` has only the gate's rows, and the result is their activation.

    The constructor makes experts of zeros, for `load_state_dict` to fill; `dtype` is the biases'.
    """

    gate_up_codes: Tensor
    gate_up_scales: Tensor
    gate_up_bias: nn.Parameter | None
    down_codes: Tensor
    down_scales: Tensor
    down_bias: nn.Parameter | None
    interleaved: bool | None = None  # also for a pickled layer that has neither
    total_experts: int | None = None
    gated: bool = True
    weight_format: str = "mxfp4"

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        gate: str | Gate = "silu",
        alpha: float | None = None,
        limit: float | None = None,
        activation_bits: int = 16,
        interleaved: bool | None = None,
        total_experts: int | None = None,
        gated: bool = True,
        weight_format: str = "mxfp4",
    ) -> None:
        super().__init__()
        require_activation_bits(activation_bits)
        require_format(weight_format, activation_bits)
        require_features(hidden_size=hidden_size, twice_intermediate_size=2 * intermediate_size)
        if not 0 < num_experts <= MOST_EXPERTS:
            raise ValueError(f"num_experts must be from 1 to {MOST_EXPERTS}, got {num_experts}")
        if total_experts is not None and total_experts < num_experts:
            raise ValueError(f"total_experts must be at least num_experts={num_experts}, got {total_experts}")
        if not isinstance(gate, Gate) and gate not in GATES:
            raise ValueError(f"gate must be {', '.join(map(repr, GATES))} or a Gate, got {gate!r}")
        if gate != "gpt_oss" and (alpha, limit) != (None, None):
            raise ValueError(f"alpha and limit are for gate='gpt_oss', and {gate!r} would ignore them; see Gate")
        if interleaved not in (None, False, True):
            raise TypeError(f"interleaved must be True, False or None, got {interleaved!r}")
        described = gate if isinstance(gate, Gate) else Gate(up_offset=int(gate == "gpt_oss"))
        if not gated and (interleaved or described.up_offset or (described.up_limit, described.up_cap) != (None, None)):
            raise ValueError(f"with gated=False there are no up values, to interleave or for {gate!r} to change")
        self.gated, self.weight_format = bool(gated), weight_format
        self.interleaved, self.total_experts = interleaved, total_experts
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.alpha, self.limit = float(1.702 if alpha is None else alpha), float(7 if limit is None else limit)
        self.gate, self.activation_bits = gate, activation_bits
        for name, (width, depth) in self._shapes().items():
            n, k = width + padding(width), depth + padding(depth)
            for kind, size in (("codes", k // 2), ("scales", scale_shape(n, k, weight_format)[1])):
                self.register_buffer(
                    f"{name}_{kind}", torch.zeros((num_experts, n, size), dtype=torch.uint8, device=device)
                )
            zeros = torch.zeros((num_experts, width), dtype=dtype, device=device)
            self.register_parameter(f"{name}_bias", nn.Parameter(zeros, requires_grad=False) if bias else None)

    @classmethod
    def from_dense(
        cls,
        gate_up: Tensor,
        down: Tensor,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        **options: Any,
    ) -> "Experts":
        """Quantise `gate_up` [E, 2 I, H] and `down` [E, H, I]. `options` are the constructor's."""
        for name, weight in (("gate_up", gate_up), ("down", down)):
            require_tensor(name, weight, FLOAT_TYPES)
        halves, weight_format = 2 if options.get("gated", True) else 1, options.get("weight_format", "mxfp4")
        if gate_up.dim() != 3 or down.dim() != 3 or gate_up.shape != (len(down), halves * down.shape[2], down.shape[1]):
            raise ValueError(
                f"gate_up [E, {halves} I, H] needs down [E, H, I], got {list(gate_up.shape)} and {list(down.shape)}"
            )
        quantized = quantize_weight("gate_up", gate_up, weight_format), quantize_weight("down", down, weight_format)
        return cls.from_quantized(*quantized, gate_up_bias, down_bias, **options)

    @classmethod
    def from_quantized(
        cls,
        gate_up: Quantized,
        down: Quantized,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        **options: Any,
    ) -> "Experts":
        """Copy a checkpoint's row-major pairs: codes [E, N, K/2] or [E, N, K/32, 16], and scales [E, N, K/32].

        NVFP4 comes as triples, whose tensor scales are one number, or one for each expert or row.
        """
        parts = {"gate_up": matching_bytes(*gate_up), "down": matching_bytes(*down)}
        weight_format = options.setdefault("weight_format", format_of_rows(parts["down"]))
        require_format(weight_format)
        if set(map(format_of_rows, parts.values())) != {weight_format}:
            raise ValueError(f"gate_up and down must both be {weight_format.upper()}")
        up_shape, down_shape = (part[1].shape for part in parts.values())
        halves, size = 2 if options.get("gated", True) else 1, VALUES_PER_SCALE[weight_format]
        if (
            (len(up_shape), len(down_shape)) != (3, 3)
            or up_shape != (down_shape[0], up_shape[1] // halves * halves, cdiv(down_shape[1], size))
            or down_shape[2] != cdiv(up_shape[1], halves * size)
        ):
            raise ValueError(
                f"gate_up's scales [E, {halves} I, H/{size}] need down's [E, H, I/{size}], "
                f"got {list(up_shape)} and {list(down_shape)}"
            )
        layer = cls(down_shape[0], down_shape[1], up_shape[1] // halves, device="meta", **options)
        for (name, (codes, scales, *rest)), bias in zip(parts.items(), (gate_up_bias, down_bias), strict=True):
            if bias is not None:
                require_tensor(f"{name}_bias", bias, FLOAT_TYPES)
                if bias.shape != scales.shape[:2]:
                    raise ValueError(f"{name}_bias must be {list(scales.shape[:2])}, got {list(bias.shape)}")
                setattr(layer, f"{name}_bias", nn.Parameter(bias.detach().clone(), requires_grad=False))
            elif (asked_for := getattr(layer, f"{name}_bias")) is not None:
                setattr(layer, f"{name}_bias", nn.Parameter(torch.zeros_like(asked_for, device=codes.device), False))
            for kind, tensor in zip(("codes", "scales"), pack_experts(codes, scales, *rest), strict=True):
                setattr(layer, f"{name}_{kind}", tensor)
        return layer

    def _shapes(self) -> dict[str, tuple[int, int]]:
        hidden, inner = self.hidden_size, self.intermediate_size
        return {"gate_up": ((1 + self.gated) * inner, hidden), "down": (hidden, inner)}

    def to_quantized(self) -> tuple[Quantized, Quantized]:
        """The row-major tensors of `gate_up` and `down`, as `from_quantized` takes them."""
        gate_up, down = (
            row_major(getattr(self, f"{name}_codes"), getattr(self, f"{name}_scales"), *shape)
            for name, shape in self._shapes().items()
        )
        return gate_up, down

    def to_dense(self, dtype: torch.dtype = torch.bfloat16) -> tuple[Tensor, Tensor]:
        """The values of `gate_up` and `down`, as `from_dense` takes them."""
        pairs = zip(self.to_quantized(), self._shapes().values(), strict=True)
        gate_up, down = (dequantize(*pair)[..., :k].to(dtype).contiguous() for pair, (_, k) in pairs)
        return gate_up, down

    def forward(self, x: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
        """`x` is [..., hidden], and the others [tokens, choices]. An id that names no expert adds nothing."""
        packed = [self.gate_up_codes, self.gate_up_scales, self.down_codes, self.down_scales]
        biases = self.gate_up_bias, self.down_bias
        rows, is_fp32 = as_activations(x, self.hidden_size)
        rows = rows.reshape(x.shape[:-1].numel(), rows.shape[-1])
        require_tensor("expert_ids", expert_ids, _ID_TYPES)
        require_tensor("routing_weights", routing_weights, (*FLOAT_TYPES, torch.float64))
        if (
            expert_ids.dim() == 0
            or expert_ids.shape[:-1].numel() != len(rows)
            or routing_weights.shape != expert_ids.shape
        ):
            raise ValueError(
                f"expert_ids and routing_weights must both be [{len(rows)}, choices], "
                f"got {list(expert_ids.shape)} and {list(routing_weights.shape)}"
            )
        for tensor in (expert_ids, routing_weights, *packed, *biases):
            if tensor is not None and tensor.device != x.device:
                raise ValueError(f"x is on {x.device}, but the routing or the experts are on {tensor.device}")
        routes = (tensor.reshape(len(rows), tensor.shape[-1]) for tensor in (expert_ids, routing_weights))
        floats = rows, routing_weights, *(bias for bias in biases if bias is not None)
        run: Any = moe.run if ops.is_plain_call(*floats) else moe.experts
        out = run(rows, *routes, packed, *biases, *self._settings()).view(x.shape)
        return out.float() if is_fp32 else out

    def _settings(self) -> tuple:
        """The operator's arguments that follow its tensors."""
        named = self.gate == "gpt_oss", self.alpha, self.limit
        described: tuple = None, None
        if isinstance(self.gate, Gate):
            numbers = (getattr(self.gate, name) for name in NUMBERS)
            described = self.gate.activation, [math.inf if number is None else number for number in numbers]
        sizes = self.hidden_size, self.intermediate_size
        return *sizes, *named, self.activation_bits, *described, self.interleaved, self.total_experts, self.gated

    def _described_gate(self) -> dict[str, Any]:
        """Equal for equal gates, however they were named. Defaults are left out, so that `Gate` can grow."""
        is_gpt_oss = self.gate == "gpt_oss"
        gate = self.gate if isinstance(self.gate, Gate) else moe.gate_of(is_gpt_oss, self.alpha, self.limit, None)
        changed = {name: value for name, value in vars(gate).items() if value != getattr(Gate, name)}
        interleaved = is_gpt_oss if self.interleaved is None else bool(self.interleaved)
        return {"gate": changed, "interleaved": interleaved, "gated": self.gated}

    def __getattr__(self, name: str) -> Any:
        if name == "down_proj":  # As it saves some families, transformers looks up each key's parameter.
            return nn.Parameter(state.placeholder(3), requires_grad=False)
        return super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        refuse_copy_for_training("a layer of experts")
        return super().__getstate__()

    def get_extra_state(self) -> Tensor:
        return state.encode_settings(state.settings_of(self) | self._described_gate())

    def set_extra_state(self, settings: Tensor) -> None:
        """Weights are only right with their own gate. A layer that is loaded keeps its bits."""
        ours, stored = self._described_gate(), state.decode_settings(settings)
        if (theirs := {key: stored.get(key) for key in ours}) != ours:
            text = "{}, interleaved={interleaved}, gated={gated}"
            found, wanted = (text.format(Gate(**each["gate"]), **each) for each in (theirs, ours))  # type: ignore[arg-type]
            raise ValueError(f"the state is of experts with {found}, but these have {wanted}")

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}down_proj"] = state.placeholder(3)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for key in state_dict:
            if key.startswith(prefix) and "lora_" in key.removeprefix(prefix):  # peft would drop it silently.
                raise ValueError(f"the adapter holds {key}, but packed experts are frozen and cannot apply it")
        state.vet_settings(state_dict, prefix, "down_proj", self.get_extra_state())
        self.set_extra_state(state_dict[prefix + state.SETTINGS])  # torch would call it after the weights have changed.
        for name, (n, k) in self._shapes().items():
            # A checkpoint's groups are whole, so the end of the last may hold anything.
            like, k = getattr(self, f"{name}_codes"), k + -k % VALUES_PER_SCALE[self.weight_format]
            state.vet_weight(state_dict, f"{prefix}{name}_", like, self.weight_format, n, k)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        fields = ("num_experts", "hidden_size", "intermediate_size", "gate", "activation_bits")
        return ", ".join(f"{field}={getattr(self, field)}" for field in fields) + f", {self.weight_format.upper()}"
