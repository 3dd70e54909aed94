"""The entry point that vLLM calls as it starts. Without MXFP4MM_VLLM=1 it imports nothing of vLLM's."""

import os


def register() -> None:
    switch = os.environ.get("MXFP4MM_VLLM", "0")
    if switch not in ("", "0", "1"):
        raise ValueError(f"MXFP4MM_VLLM must be 0 or 1, got {switch!r}")
    if switch == "1":
        from vllm.model_executor.layers.quantization import register_quantization_config

        from .vllm.layers import CompressedTensors, Quark

        register_quantization_config("compressed-tensors")(CompressedTensors)
        register_quantization_config("quark")(Quark)
