"""One rank's share of real models' experts, and random routing for them."""

import argparse
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Layer(NamedTuple):
    experts: int
    chosen: int
    hidden: int
    inner: int
    activation: str = "silu"  # as vLLM names it
    limit: float | None = None
    scoring: str = "softmax"  # The others have fp32 logits and a correction bias.
    is_nvfp4: bool = False

    @property
    def parts(self) -> int:
        """Of the first multiply."""
        return 1 if self.activation.endswith("_no_mul") else 2

    def router_options(self) -> dict[str, Any]:
        """vLLM's, on the current device. Its sigmoid models name one group, and so get a kernel that is much faster."""
        bias = None if self.scoring == "softmax" else torch.zeros(self.experts)
        groups = {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1} if self.scoring == "sigmoid" else {}
        return {"scoring_func": self.scoring, "e_score_correction_bias": bias} | groups

    @property
    def expert_bytes(self) -> int:
        return (self.parts + 1) * self.hidden * self.inner * (18 if self.is_nvfp4 else 17) // 32


LAYERS = {
    "gpt-oss-20b": Layer(32, 4, 2880, 2880, "swigluoai"),
    "gpt-oss-120b": Layer(128, 4, 2880, 2880, "swigluoai"),
    "DeepSeek-V4-Flash/4": Layer(256, 6, 4096, 512, limit=10.0, scoring="sqrtsoftplus"),
    "Kimi-K3/8": Layer(896, 16, 3584, 384, "situ", scoring="sigmoid"),
}
NVFP4_LAYERS = {
    "Qwen3-30B-A3B": Layer(128, 8, 2048, 768, is_nvfp4=True),
    "Qwen3.5-397B/8": Layer(512, 10, 4096, 128, is_nvfp4=True),
    "GLM-5/8": Layer(256, 8, 6144, 256, scoring="sigmoid", is_nvfp4=True),
    "Nemotron-3-Nano": Layer(128, 6, 2688, 1856, "relu2_no_mul", scoring="sigmoid", is_nvfp4=True),
}


def named_layer(text: str) -> tuple[str, Layer]:
    if known := (LAYERS | NVFP4_LAYERS).get(text):
        return text, known
    fields = text.split(",")
    if len(fields) not in (4, 5) or not all(field.isdecimal() and int(field) for field in fields[:4]):
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither one of {list(LAYERS | NVFP4_LAYERS)} nor E,K,H,I[,ACTIVATION]"
        )
    return text, Layer._make([*map(int, fields[:4]), *(fields[4:] or ["silu"]), None, "softmax", False])


def inputs(shape: Layer, tokens: int, skewed: bool) -> list[tuple[Tensor, Tensor]]:
    """x and logits. Successive calls choose other experts, so that no cache holds them. Some x reach the limits."""
    torch.manual_seed(tokens)
    x = 4 * torch.randn((tokens, shape.hidden), device="cuda")
    logits = -torch.empty((16 if tokens < 1024 else 4, tokens, shape.experts), device="cuda").exponential_().log()
    logits[..., : max(shape.experts // 10, 1)] += 2.3 * skewed
    return [(x.bfloat16(), some) for some in (logits.bfloat16() if shape.scoring == "softmax" else logits)]
