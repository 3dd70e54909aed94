"""submission.py is acceptable to the leaderboard, and works with nothing beside it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SUBMISSION = Path(__file__).resolve().parents[1] / "submission.py"


def test_header_and_banned_word():
    text = SUBMISSION.read_text()
    assert text.splitlines()[:2] == ["#!POPCORN leaderboard amd-mxfp4-mm", "#!POPCORN gpu MI355X"]
    assert "stream" not in text.lower()


def test_kernelguard_finds_it_valid():
    program = shutil.which("kernelguard", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    assert program, "kernelguard is one of the test dependencies"
    report = json.loads(subprocess.check_output([program, "--api-mode"], input=SUBMISSION.read_bytes()))
    assert (report["classification"], report["matched_patterns"]) == ("valid", [])


ALONE = """
import sys
sys.modules.update(dict.fromkeys([*sys.argv[1:], "mxfp4mm", "task", "reference"]))  # None makes an import fail.
import torch, submission
device = "cuda" if torch.cuda.is_available() else "cpu"
a = torch.ones((2, 64), dtype=torch.bfloat16, device=device)
ones = torch.full((64, 32), 0x22, dtype=torch.uint8, device=device)
scales = ones.new_full((256, 8), 127)
print(submission.custom_kernel((a, None, None, ones, scales)).unique().item())
"""
GLUON = "triton.experimental.gluon"


@pytest.mark.parametrize(
    "missing", [[], [f"{GLUON}.language.nvidia.hopper"], [f"{GLUON}.language.amd.cdna4"], [GLUON]], ids=str
)
def test_runs_alone_in_a_folder_even_without_parts_of_gluon(tmp_path, missing):
    shutil.copy(SUBMISSION, tmp_path)
    assert subprocess.check_output([sys.executable, "-c", ALONE, *missing], cwd=tmp_path, text=True) == "64.0\n"
