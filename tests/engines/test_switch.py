"""The entry points, with the switch off, wrong, or beside another version of the engine."""

import contextlib
import importlib
import sys
from unittest import mock

import pytest

from .ranks import needs_sglang, needs_vllm, python, switch_of

# SGLang would log any other exception, and start without us.
_ENDINGS = {"vllm": (ValueError, RuntimeError), "sglang": SystemExit}
each_engine = pytest.mark.parametrize("engine", _ENDINGS)


def _register(engine):
    importlib.import_module(f"mxfp4mm.serving.{engine}.plugin").register()


@needs_sglang
def test_without_the_switch_sglang_is_unchanged():
    script = (
        "import sys, tests; from sglang.srt.plugins import load_plugins; load_plugins(); "
        "assert [name for name in sys.modules if 'serving.sglang.' in name] == ['mxfp4mm.serving.sglang.plugin']"
    )
    assert python("-c", script, MXFP4MM_SGLANG="").wait() == 0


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


def test_the_package_imports_no_engine_and_no_transformers():
    script = (
        "import sys, mxfp4mm.serving.vllm.plugin as v, mxfp4mm.serving.sglang.plugin as s; v.register(); s.register(); "
        "assert not {'vllm', 'sglang', 'transformers'} & set(sys.modules)"
    )
    assert python("-c", script, MXFP4MM_VLLM="0", MXFP4MM_SGLANG="0").wait() == 0


@each_engine
@pytest.mark.parametrize(("suffix", "value"), [("", "yes"), ("_ACTIVATION_BITS", "6")])
def test_a_wrong_switch_is_named(monkeypatch, engine, suffix, value):
    monkeypatch.setenv(switch_of(engine), "1")
    monkeypatch.setenv(name := switch_of(engine) + suffix, value)
    with pytest.raises(_ENDINGS[engine], match=f"{name} must be .* got '{value}'"):
        _register(engine)


@pytest.mark.parametrize(("engine", "known"), [("vllm", "vLLM 0.35 and 0.36"), ("sglang", "SGLang 1.0")])
@pytest.mark.parametrize("switch", ["1", "strict"])
def test_an_unknown_version_is_left_alone(monkeypatch, caplog, engine, known, switch):
    monkeypatch.setenv(switch_of(engine), switch)
    monkeypatch.setitem(sys.modules, engine, None)  # so that any import from it fails
    message = f"took nothing, since it knows {known}, and this is 0.37.1"
    stopping = pytest.raises(_ENDINGS[engine], match=message) if switch == "strict" else contextlib.nullcontext()
    with mock.patch("importlib.metadata.version", return_value="0.37.1"), stopping:
        _register(engine)
    assert caplog.messages == [f"mxfp4mm {message}"] * (switch == "1")


@each_engine
def test_bits_without_the_switch_are_pointed_out(monkeypatch, caplog, engine):
    monkeypatch.delenv(switch_of(engine), raising=False)
    monkeypatch.delitem(sys.modules, engine, raising=False)
    monkeypatch.setenv(f"{switch_of(engine)}_ACTIVATION_BITS", "8")
    _register(engine)
    assert [(record.levelname, f"set {switch_of(engine)}=1" in record.message) for record in caplog.records] == [
        ("WARNING", True)
    ]
