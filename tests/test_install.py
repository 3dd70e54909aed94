"""The package installs outside the checkout, and works there."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def _wheel(folder):
    subprocess.check_call([*PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, ROOT])
    return next(folder.glob("mxfp4mm-*.whl"))


def _git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [_wheel, _git_url])
def test_installs_checks_and_exports(tmp_path, source):
    site = tmp_path / "site"
    subprocess.check_call([*PIP, "install", "--no-deps", "--no-build-isolation", "--target", site, source(tmp_path)])
    assert [path.name.partition("-")[0] for path in sorted(site.iterdir())] == ["bin", "mxfp4mm", "mxfp4mm"]
    assert not any(path.is_symlink() for path in site.rglob("*"))

    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *filter(None, [os.getenv("PYTHONPATH")])])}

    def run(*arguments):
        return subprocess.check_output([site / "bin" / "mxfp4mm", *arguments], cwd=tmp_path, env=environment, text=True)

    assert run("check", "4,64,128").endswith("1 passed, 0 failed\n")
    run("export")
    assert (tmp_path / "submission.py").read_bytes() == (site / "mxfp4mm" / "submission.py").read_bytes()
