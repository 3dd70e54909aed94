"""One rank of `test_promises.py`, in either engine."""

import importlib
import os
import sys
from unittest import mock

from .ranks import switch_of
from .test_promises import CHOICES, SERVED, tokens

engine = importlib.import_module(f"tests.engines.in_{sys.argv[1]}")


def _outputs(model):
    layer = model.model.layers[0]
    heads = (getattr(layer, "self_attn", None) or layer.attn).qkv_proj(tokens())
    block = getattr(layer, "mlp", None) or layer.block_sparse_moe
    return heads[0] if isinstance(heads, tuple) else heads, engine.feed_forward(block, tokens())


def _served(folder, split):
    with engine.serving(folder, split):
        model, log = engine.load()
        outputs, before = _outputs(model), [tensor.data_ptr() for tensor in model.parameters()]
        engine.update(model, folder.with_suffix(".new"))
        stayed = before == [tensor.data_ptr() for tensor in model.parameters()]
        return {"outputs": outputs, "updated": _outputs(model), "stayed": stayed, "log": log}


def _choice(root, switch, backend, _):
    flags = {engine.BACKEND: backend, "load_format": "dummy"}
    with mock.patch.dict(os.environ, {switch_of(sys.argv[1]): switch}), engine.serving(root / "gpt_oss", **flags):
        try:
            with engine.without_own_kernels():
                return engine.load()[1]
        except RuntimeError as error:
            return [f"ERROR {error}"]


def _dummy(folder):
    with engine.serving(folder, load_format="dummy"):
        return _outputs(engine.load()[0])


def report(root):
    with engine.serving(root / "bf16"):  # Only a process's first model is looked at.
        found = {"bf16": engine.load()[1]}
    found |= {name: _choice(root, *choice) for name, choice in CHOICES.items()}
    found |= {(name, split): _served(root / name, split) for name, split in SERVED}
    with mock.patch.dict(os.environ, {f"{switch_of(sys.argv[1])}_ACTIVATION_BITS": "8"}):
        found["8 bits"] = _served(root / "qwen3_moe", "expert")
    return found | {"dummy": _dummy(root / "nvfp4_qwen3_moe")}
