"""Our norm, by a pass of vLLM's compiler. vLLM's own fusions come first, and we get the norms that they leave."""

from typing import Any

import torch
from torch import Tensor, fx
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationMode, get_current_vllm_config
from vllm.ir.ops import fused_add_rms_norm
from vllm.platforms import current_platform

from ...kernels.common.base import architecture_of
from ...kernels.dispatch import has_hopper_kernels
from ...kernels.hopper import WIDEST_NORM
from ..ledger import Ledger
from ..norm import add_norm
from ..report import Report, short_name
from ..trials import norm_trials


def _sums_of(norm: fx.Node) -> list[fx.Node]:
    """The nodes that take a norm's second result."""
    return [user for user in norm.users if user.args[1:] == (1,)]


class NormPass(InductorPass):
    def __init__(self) -> None:
        self.taken: set[tuple[int, torch.dtype]] = set()

    def take(self, report: Report, width: int, dtype: torch.dtype, device: torch.device) -> None:
        if width <= WIDEST_NORM and device.type != "meta" and has_hopper_kernels(architecture_of(device)):
            self.taken.add((width, dtype))
            report.warm_up("norms", device, norm_trials, (width, dtype))
            report.taken["with their residuals"]["layers' norms"] += 1

    def uuid(self) -> str:
        return self.hash_source(self, *sorted(map(str, self.taken)))

    def _fits(self, x: Tensor, residual: Tensor, weight: Tensor | None, _: float, variance_size: Any) -> bool:
        if weight is None or variance_size is not None or not x.dtype == residual.dtype == weight.dtype:
            return False
        is_taken = any(weight.shape == (width,) and x.dtype == dtype for width, dtype in self.taken)
        return is_taken and x.shape == residual.shape and x.shape[-1:] == weight.shape

    def __call__(self, graph: fx.Graph) -> None:
        """Of two norms in a row, the second adds the first's terms itself. torch.compile rounds no sum between them."""
        ours: list[fx.Node] = []
        for node in graph.find_nodes(op="call_function", target=fused_add_rms_norm.torch_op):
            x, residual, weight, epsilon, _ = arguments = fused_add_rms_norm.apply_arg_defaults(node.args)
            if self._fits(*fx.map_arg(arguments, lambda argument: argument.meta["val"])):
                before: Any = next((norm for norm in ours if residual in _sums_of(norm) and norm.args[2] is None), None)
                terms = (residual, x, None) if before is None else (*before.args[:2], x)
                node.target, node.args = add_norm, (*terms, weight, epsilon, True)
                ours.append(node)
        for node in ours:
            for unused in (result for result in _sums_of(node) if not result.users):
                graph.erase_node(unused)
            node.update_arg(5, bool(_sums_of(node)))
            node.meta.pop("eager_input_vals", None)  # Those are of the old arguments.
            node.meta["val"] = add_norm(*fx.map_arg(node.args, lambda argument: argument.meta["val"]))


def _our_pass(settings: Any) -> NormPass | None:
    """vLLM reads its passes once a model is built. None if it compiles nothing, or the user has a kernel or a pass."""
    compilation = settings.compilation_config
    is_compiled = compilation.mode == CompilationMode.VLLM_COMPILE and compilation.backend == "inductor"
    if not (is_compiled and compilation.ir_enable_torch_wrap and fused_add_rms_norm.get_priority() == ["native"]):
        return None
    found = compilation.inductor_compile_config.setdefault(current_platform.pass_key, NormPass())
    return found if isinstance(found, NormPass) else None


def offer_norms(ledger: Ledger, layer: Any, ours: object) -> None:
    """Those as wide as a `qkv_proj`'s input, if it ends up with the method `ours`, whose launch can start early."""
    if short_name(layer.prefix) == "qkv_proj" and (norms := _our_pass(get_current_vllm_config())):

        def take() -> None:
            if layer.quant_method is ours:
                norms.take(ledger.report, layer.input_size, layer.params_dtype, next(layer.parameters()).device)

        ledger.when_whole.append(take)
