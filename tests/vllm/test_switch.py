"""The entry point, with the switch off, wrong, or beside another vLLM."""

import contextlib
import sys
from unittest import mock

import pytest

from mxfp4mm.serving.vllm import plugin

from .ranks import needs_vllm, python


@needs_vllm
def test_without_the_switch_vllm_is_unchanged():
    script = (
        "from vllm.plugins import load_general_plugins; load_general_plugins(); import sys, vllm.envs; "
        "from vllm.model_executor.layers.quantization import get_quantization_config as config; "
        "assert 'mxfp4mm.serving.vllm.plugin' in sys.modules and 'mxfp4mm.serving.vllm.configs' not in sys.modules; "
        "assert 'MXFP4MM_VLLM' not in vllm.envs.compile_factors(); "
        "assert all(config(name).__module__.startswith('vllm.') for name in ('quark', 'compressed-tensors'))"
    )
    assert python("-c", script, MXFP4MM_VLLM="").wait() == 0


def test_the_package_imports_neither_vllm_nor_transformers():
    script = (
        "import sys, mxfp4mm.serving.vllm.plugin as p; p.register(); "
        "assert not {'vllm', 'transformers'} & set(sys.modules)"
    )
    assert python("-c", script, MXFP4MM_VLLM="0").wait() == 0


@pytest.mark.parametrize(("name", "value"), [("MXFP4MM_VLLM", "yes"), ("MXFP4MM_VLLM_ACTIVATION_BITS", "6")])
def test_a_wrong_switch_is_named(monkeypatch, name, value):
    monkeypatch.setenv("MXFP4MM_VLLM", "1")
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must be .* got '{value}'"):
        plugin.register()


@pytest.mark.parametrize("switch", ["1", "strict"])
def test_an_unknown_vllm_is_left_alone(monkeypatch, caplog, switch):
    monkeypatch.setenv("MXFP4MM_VLLM", switch)
    monkeypatch.setitem(sys.modules, "vllm", None)  # so that any import from it fails
    message = "took nothing, since it knows vLLM 0.35 and 0.36, and this is 0.37.1"
    stopping = pytest.raises(RuntimeError, match=message) if switch == "strict" else contextlib.nullcontext()
    with mock.patch("importlib.metadata.version", return_value="0.37.1"), stopping:
        plugin.register()
    assert caplog.messages == [f"mxfp4mm {message}"] * (switch == "1")


def test_bits_without_the_switch_are_pointed_out(monkeypatch, caplog):
    monkeypatch.delenv("MXFP4MM_VLLM", raising=False)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    monkeypatch.setenv("MXFP4MM_VLLM_ACTIVATION_BITS", "8")
    plugin.register()
    assert [(record.levelname, "set MXFP4MM_VLLM=1" in record.message) for record in caplog.records] == [
        ("WARNING", True)
    ]
