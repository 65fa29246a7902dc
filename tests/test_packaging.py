import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_wheel_holds_the_tree_and_runs_without_a_checkout(python, gpu_name, tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    tree = shutil.copytree(ROOT, tmp_path / "tree", ignore=ignored)
    built = python("-m", "build", "--no-isolation", "--outdir", tmp_path, tree)
    assert built.returncode == 0, built.stderr

    def files(folder):
        return [path.relative_to(tree / folder) for path in (tree / folder).rglob("*") if path.is_file()]

    expected = {f"pycudaops/{name}" for name in files("pycudaops") if "__pycache__" not in name.parts}
    expected |= {f"pycudaops/_cuda/{name}" for name in files("cuda")}
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("pycudaops/")} == expected
        wheel.extractall(tmp_path / "site")

    program = """
from pycudaops.core.source import KERNEL_FOLDER
from pycudaops.testing.declarations import all_declarations
from pycudaops.testing.checks.attempts import run_case
assert KERNEL_FOLDER.match("site/pycudaops/_cuda")
assert all(run_case(next(found.cases()), emulate=True) <= 1 for found in all_declarations().values())

from importlib.metadata import distribution
from PIL import Image
from pycudaops.testing.cases.scenes import moved_pair
Image.fromarray(moved_pair(64, 48, (0, 0))[0]).save("a.png")
distribution("pycudaops").entry_points["pycudaops"].load()(["match", "a.png", "a.png", "-o", "m.flo"])
"""
    installed = {"cwd": tmp_path, "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}
    process = python("-c", program, **installed)
    assert (process.returncode, (tmp_path / "m.flo").exists()) == (0, True), process.stderr
    for arguments in (["new", "Gain"], ["selftest", "gain.py", *["--emulate"] * (gpu_name is None)]):
        process = python("-m", "pycudaops", *arguments, **installed)
        assert process.returncode == 0, process.stdout + process.stderr
