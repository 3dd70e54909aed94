"""submission.py is acceptable to the leaderboard, and works with nothing beside it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SUBMISSION = Path(__file__).resolve().parents[2] / "submission.py"


def test_header_and_banned_word():
    text = SUBMISSION.read_text()
    assert text.splitlines()[:2] == ["#!POPCORN leaderboard amd-mxfp4-mm", "#!POPCORN gpu MI355X"]
    assert "stream" not in text.lower()


def test_kernelguard_finds_it_valid():
    program = shutil.which("kernelguard", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    assert program, "kernelguard is one of the test dependencies"
    report = json.loads(subprocess.check_output([program, "--api-mode"], input=SUBMISSION.read_bytes()))
    assert (report["classification"], report["matched_patterns"]) == ("valid", [])


def test_it_reads_in_one_sitting():
    assert len(SUBMISSION.read_text().splitlines()) < 1200


# The arguments are an architecture to pose as, or "real", and the modules to hide.
ALONE = """
import json, sys, warnings
sys.modules.update(dict.fromkeys(sys.argv[2:]))  # None makes an import fail.
import torch, submission

device = "cuda" if sys.argv[1] == "real" and torch.cuda.is_available() else "cpu"
a = torch.ones((2, 64), dtype=torch.bfloat16, device=device)
ones = torch.full((64, 32), 0x22, dtype=torch.uint8, device=device)
scales = ones.new_full((256, 8), 127)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    if sys.argv[1] == "real":
        report = [submission.custom_kernel((a[:m], None, None, ones, scales)).unique().item() for m in (1, 2)]
    else:
        submission.architecture_of = lambda device: sys.argv[1]
        submission.Portable.build = lambda *_: submission.Plan("Portable", lambda a, *_: a.new_zeros(len(a), 64))
        report = [submission.plan_for(a[:m], ones, scales)[::2] for m in (1, 2)]
print(json.dumps([report, [str(item.message) for item in caught if "mxfp4mm" in str(item.message)]]))
"""
GLUON = "triton.experimental.gluon"
HOPPER, CDNA4 = f"{GLUON}.language.nvidia.hopper", f"{GLUON}.language.amd.cdna4"


def _alone(folder, architecture, *missing):
    shutil.copy(SUBMISSION, folder)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", ALONE, architecture, *missing, "task", "reference"]
    return json.loads(subprocess.check_output(command, cwd=folder, env=environment))


# Triton's own launcher needs its Gluon, so a real launch cannot go without.
@pytest.mark.parametrize(
    ("where", "missing"), [("cpu", []), ("cpu", [GLUON]), pytest.param("gpu", [], marks=pytest.mark.gpu)], ids=str
)
def test_right_answers_alone_in_a_folder(tmp_path, monkeypatch, where, missing):
    if where == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert _alone(tmp_path, "real", "mxfp4mm", *missing)[0] == [64, 64]


@pytest.mark.parametrize(
    ("architecture", "missing", "cause"),
    [
        ("cuda:90", "mxfp4mm", "pip install"),
        ("cuda:90", HOPPER, "no Gluon for Hopper"),
        ("cuda:90", GLUON, "no Gluon for Hopper"),
        ("hip:gfx950", CDNA4, "no Gluon for CDNA 4"),
        ("hip:gfx950", GLUON, "no Gluon for CDNA 4"),
    ],
)
def test_what_is_missing_is_said_once_and_shows_in_the_plan(tmp_path, architecture, missing, cause):
    plans, said = _alone(tmp_path, architecture, missing)
    assert [(path, cause in fallback) for path, fallback in plans] == [("Portable", True)] * 2
    assert [cause in message for message in said] == [True]
