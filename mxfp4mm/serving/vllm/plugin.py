"""The entry point that vLLM calls as it starts. Without MXFP4MM_VLLM=1 it imports nothing of vLLM's."""

import importlib.metadata
import os

from ... import __version__

TESTED_VLLM = "0.35.0"
SWITCH, BITS = "MXFP4MM_VLLM", "MXFP4MM_VLLM_ACTIVATION_BITS"


def asked_bits() -> int | None:
    bits = os.environ.get(BITS, "")
    if bits not in ("", "16", "8", "4"):
        raise ValueError(f"{BITS} must be 16, 8 or 4, got {bits!r}")
    return int(bits) if bits else None


def register() -> None:
    switch = os.environ.get(SWITCH, "0")
    if switch not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} must be 0 or 1, got {switch!r}")
    if switch != "1":
        return
    asked_bits()
    try:
        from vllm.envs import environment_variables
        from vllm.model_executor.layers.quantization import register_quantization_config

        from .configs import CONFIGS
    except (ImportError, AttributeError, ValueError) as error:
        raise ImportError(
            f"mxfp4mm was tested with vLLM {TESTED_VLLM}, and does not find its interfaces in vLLM "
            f"{importlib.metadata.version('vllm')} ({error}); install that version, or unset {SWITCH}"
        ) from error
    # vLLM keeps compiled graphs apart by these, and passes them on to its workers.
    environment_variables.update({SWITCH: lambda: __version__, BITS: asked_bits})
    for name, config in CONFIGS.items():
        register_quantization_config(name)(config)
