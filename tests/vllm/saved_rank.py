"""One rank of `test_saved.py`."""

from .experts_rank import _load, _serving
from .test_experts import layer_inputs
from .test_saved import KINDS


def _outputs(folder):
    with _serving(folder) as settings:
        layer, x = _load(settings)[0].model.layers[1], layer_inputs(64, 4)[0] / 64
        feed_forward = getattr(layer, "mlp", None) or layer.block_sparse_moe
        layer.self_attn.qkv_proj.return_bias = False  # The families differ in this.
        return layer.self_attn.qkv_proj(x), feed_forward(x)


def report(root):
    return {kind: _outputs(root / kind) for kind in KINDS}
