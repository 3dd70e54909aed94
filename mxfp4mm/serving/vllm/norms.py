"""Our norm, by a pass of vLLM's compiler. vLLM's own fusions come first, and we get the norms that they leave."""

from typing import Any

import torch
from torch import Tensor, fx
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationMode
from vllm.ir.ops import fused_add_rms_norm
from vllm.platforms import current_platform

from ...kernels.hopper import WIDEST_NORM
from ..norm import add_norm
from ..report import Report
from ..trials import norm_trials


def _sums_of(norm: fx.Node) -> list[fx.Node]:
    """The nodes that take a norm's second result."""
    return [user for user in norm.users if user.args[1:] == (1,)]


class NormPass(InductorPass):
    def __init__(self) -> None:
        self.taken: set[tuple[int, torch.dtype]] = set()

    def take(self, report: Report, projection: Tensor) -> None:
        """The norms that are as wide as the input of the `projection`'s weights."""
        if projection.shape[1] <= WIDEST_NORM:
            self.taken.add(like := (projection.shape[1], projection.dtype))
            report.warm_up("norms", projection.device, norm_trials, like)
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


def offer_norms(settings: Any) -> NormPass | None:
    """vLLM reads its passes once a model is built. None if it compiles nothing, or the user has a kernel or a pass."""
    compilation = settings.compilation_config
    is_compiled = compilation.mode == CompilationMode.VLLM_COMPILE and compilation.backend == "inductor"
    if not (is_compiled and compilation.ir_enable_torch_wrap and fused_add_rms_norm.get_priority() == ["native"]):
        return None
    found = compilation.inductor_compile_config.setdefault(current_platform.pass_key, NormPass())
    return found if isinstance(found, NormPass) else None
