"""The demo, and the Python examples in the README and the docs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from pycudaops.testing.matcher_benchmark import moved_pair

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]
PAGES.remove(NEW_OPERATOR := ROOT / "docs/new-operator.md")


def follow_the_shell_example(text, folder):
    """Without ffmpeg, its line is left out, and the frames are put there instead."""
    (script,) = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    (folder / "source").mkdir()
    for number, frame in enumerate(moved_pair(64, 48, (4, 2)), 1):
        Image.fromarray(frame).save(folder / f"source/{number:06}.ppm")
    if shutil.which("ffmpeg"):
        script = "ffmpeg -i source/%06d.ppm video.mp4\n" + script
    else:
        script = re.sub("ffmpeg .*", "cp source/* frames", script)
    program = 'pycudaops() { "$0" -m pycudaops "$@"; }\n' + script
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    subprocess.run(
        ["bash", "-ec", program, sys.executable], cwd=folder, env=variables, stdin=subprocess.DEVNULL, check=True
    )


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


def test_following_the_page_adds_an_operator(python, tmp_path):
    for folder in ("cuda", "pycudaops"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for name, code in re.findall(r"```\w+\n(?://|#) (\S+)\n(.*?)```", NEW_OPERATOR.read_text(), re.DOTALL):
        (tmp_path / name).write_text(code)
    process = python("-m", "pycudaops", "selftest", "Scale", "--emulate", cwd=tmp_path)
    assert (process.returncode, " 5 " in process.stdout) == (0, True), process.stdout + process.stderr


def test_demo(python, gpu_name, tmp_path):
    process = python(ROOT / "scripts/demo.py", tmp_path / "demo.png", tmp_path / "matches.png", 2 if gpu_name else 5)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("matches NumPy" if gpu_name else " ms\n") == 4
    assert (gpu_name or "Running on NumPy instead") in process.stdout
    assert float(re.search(r"matches, ([\d.]+)% within 10 px", process.stdout)[1]) > 90
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("demo.png", "matches.png"))
