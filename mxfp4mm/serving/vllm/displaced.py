"""Which of vLLM's kernels a layer would have got, and the bits that their activations would have had."""

from typing import Any, NamedTuple

from vllm.model_executor.kernels.linear import init_mxfp4_linear_kernel, init_nvfp4_linear_kernel

from .policy import architecture

_FP8_BACKENDS = ("HUMMING", "DEEPGEMM", "FP8")  # The others widen FP8 activations to 16 bits.


class Displaced(NamedTuple):
    name: str
    bits: int


def _is_fp8(key: Any) -> bool:
    return key is not None and "float8" in str(key.dtype)


def _as_declared(name: str, bits: int) -> Displaced:
    """Without FP4 tensor cores, vLLM does not round to 4 bits."""
    return Displaced(name, 16 if bits == 4 and architecture() != "hip:gfx950" else bits)


def of_experts(method: Any, declared: int) -> Displaced:
    """`method` is vLLM's own, or None if it has no kernel here."""
    backend = getattr(getattr(method, "mxfp4_backend", None), "name", "NONE")
    if backend == "NONE" or declared == 4:
        return _as_declared("no kernel" if backend == "NONE" else backend, declared)
    wants_fp8 = declared == 8 or _is_fp8(getattr(method, "activation_key", None))
    return Displaced(backend, 8 if wants_fp8 and any(part in backend for part in _FP8_BACKENDS) else 16)


def of_linear(scheme: Any, declared: int) -> Displaced:
    """`scheme` is the one that vLLM's own method left on the layer, or None."""
    if scheme is None:
        return _as_declared("no kernel", declared)
    try:
        kernel = getattr(scheme, "kernel", None) or init_mxfp4_linear_kernel(scheme.activation_quant_key)
    except ValueError:
        return _as_declared("no kernel", declared)
    executed = kernel.executed_activation_key(kernel.config.activation_quant_key)
    return Displaced(type(kernel).__name__, 16 if executed is None else 8 if _is_fp8(executed) else declared)


def of_nvfp4(method: Any, is_experts: bool) -> Displaced:
    if is_experts or method is None:
        return Displaced(getattr(getattr(method, "nvfp4_backend", None), "name", "no kernel"), 16)
    try:
        return Displaced(type(init_nvfp4_linear_kernel(use_a16=True)).__name__, 16)
    except ValueError:
        return Displaced("no kernel", 16)
