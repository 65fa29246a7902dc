"""The demo, and the Python examples in the README and the docs."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.flow.clips import pan, save_video
from tests.guide import NEW_OPERATOR, examples_of_the_new_layer
from tests.processes import environment

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]
PAGES.remove(NEW_OPERATOR)


def follow_the_shell_example(text, folder):
    (script,) = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    save_video(folder / "video.mp4", pan(2))
    program = 'pycudaops() { "$0" -m pycudaops "$@"; }\n' + script
    subprocess.run(["bash", "-ec", program, sys.executable], cwd=folder, env=environment(), check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(python, stub_driver, gpu_name, tmp_path, page):
    text = page.read_text()
    if page.stem == "cupy":
        pytest.importorskip("cupy") if gpu_name else pytest.skip("no GPU")
    if page.stem == "neon":
        shutil.copytree(ROOT / "tests/stub/neon", tmp_path / "neon")
    if page.stem == "video":
        follow_the_shell_example(text, tmp_path)
    for name, code in re.findall(r"```cuda\n// (\S+)\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(code)
    program = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    process = python("-c", program, cwd=tmp_path, **({} if gpu_name else {"LD_LIBRARY_PATH": stub_driver}))
    assert (process.returncode, process.stderr) == (0, "")


def passed_cases(python, gpu_name, layer, folder):
    process = python("-m", "pycudaops", "selftest", layer, "--json", *["--emulate"] * (gpu_name is None), cwd=folder)
    assert process.returncode == 0, process.stdout + process.stderr
    return json.loads(process.stdout)["layers"][0]["cases"]


def test_following_the_page_gives_a_layer(python, gpu_name, tmp_path):
    files, program = examples_of_the_new_layer()
    for name, code in files.items():
        (tmp_path / name).write_text(code)
    assert passed_cases(python, gpu_name, "add_norm.py", tmp_path) == 11
    process = python("-c", program, cwd=tmp_path)
    assert (process.returncode, process.stderr) == (0, "")


def test_a_built_in_layer_is_three_files_and_two_lines(python, gpu_name, tmp_path):
    for folder in ("cuda", "pycudaops"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    files, _ = examples_of_the_new_layer()
    layer, cases = files["add_norm.py"].split("def case(")
    (tmp_path / "cuda/add_norm.cu").write_text(files["add_norm.cu"])
    (tmp_path / "pycudaops/layers/add_norm.py").write_text(layer)
    declaration = f"from pycudaops.layers.add_norm import *\ndef case({cases}"
    (tmp_path / "pycudaops/testing/declarations/add_norm.py").write_text(declaration)
    lines = re.findall(r"^    (from pycudaops.layers.*|.*_built_in.*)$", NEW_OPERATOR.read_text(), re.MULTILINE)
    for name, line in zip(("pycudaops/__init__.py", "pycudaops/interop/torch/__init__.py"), lines, strict=True):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace("\n__all__", f"\n{line}\n__all__", 1))

    assert passed_cases(python, gpu_name, "AddNorm", tmp_path) == 11
    program = """
import torch
from pycudaops.interop.torch import *
inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 5), (2, 5), 5)]
assert torch.autograd.gradcheck(AddNorm(), inputs)
assert torch.ops.pycudaops.add_norm
"""
    process = python("-c", program, cwd=tmp_path)
    assert (process.returncode, process.stderr) == (0, "")


def test_demo(python, gpu_name, tmp_path):
    process = python(ROOT / "scripts/demo.py", tmp_path / "demo.png", tmp_path / "matches.png", 2 if gpu_name else 5)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("matches NumPy" if gpu_name else " ms\n") == 6
    assert float(re.search(r"([\d.]+)% peak within 1 px", process.stdout)[1]) > 60
    assert (gpu_name or "Running on NumPy instead") in process.stdout
    assert float(re.search(r"matches, ([\d.]+)% within 10 px", process.stdout)[1]) > 90
    assert all(
        (tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("demo.png", "matches.png", "flow.png")
    )
    assert float(re.search(r"ms, from and to host arrays: a mean error of ([\d.]+)", process.stdout)[1]) < 2
