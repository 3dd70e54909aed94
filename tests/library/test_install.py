"""The package installs outside the checkout, and works there."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def _wheel(folder):
    subprocess.check_call([*PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, ROOT])
    return next(folder.glob("mxfp4mm-*.whl"))


def _git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


def _without_links(folder):
    """A checkout as git leaves it with core.symlinks=false."""
    clone = shutil.copytree(ROOT, folder / "clone", symlinks=True, ignore=shutil.ignore_patterns(".*", "tests"))
    for link in [path for path in clone.rglob("*") if path.is_symlink()]:
        target = str(link.readlink())
        link.unlink()
        link.write_text(target)
    return clone


def test_a_checkout_without_links_runs(tmp_path):
    command = [sys.executable, "-m", "mxfp4mm", "export", tmp_path]
    subprocess.check_call(command, cwd=_without_links(tmp_path))
    assert (tmp_path / "submission.py").read_bytes() == (ROOT / "submission.py").read_bytes()


@pytest.mark.parametrize("source", [_wheel, _git_url, _without_links])
def test_installs_checks_and_exports(tmp_path, source):
    site = tmp_path / "site"
    subprocess.check_call([*PIP, "install", "--no-deps", "--no-build-isolation", "--target", site, source(tmp_path)])
    assert [path.name.partition("-")[0] for path in sorted(site.iterdir())] == ["bin", "mxfp4mm", "mxfp4mm"]
    assert not any(path.is_symlink() for path in site.rglob("*"))

    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *filter(None, [os.getenv("PYTHONPATH")])])}

    def run(*arguments):
        return subprocess.check_output([site / "bin" / "mxfp4mm", *arguments], cwd=tmp_path, env=environment, text=True)

    (tmp_path / "timeit.py").write_text("raise SystemExit('the current folder is on the path')")
    assert run("check", "4,64,128").endswith("1 passed, 0 failed\n")
    assert run("--version").split()[1] == next(site.glob("*.dist-info")).stem.partition("-")[2]
    run("export")
    assert (tmp_path / "submission.py").read_bytes() == (site / "mxfp4mm" / "submission.py").read_bytes()
