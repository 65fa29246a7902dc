"""The demo, and the Python examples in the README and the docs."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(python, stub_driver, gpu_name, tmp_path, page):
    text = page.read_text()
    for name, code in re.findall(r"```cuda\n// (\S+)\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(code)
    program = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    process = python("-c", program, cwd=tmp_path, **({} if gpu_name else {"LD_LIBRARY_PATH": stub_driver}))
    assert (process.returncode, process.stderr) == (0, "")


def test_demo(python, gpu_name, tmp_path):
    process = python(ROOT / "scripts/demo.py", tmp_path / "demo.png", tmp_path / "matches.png", 2 if gpu_name else 5)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("matches NumPy" if gpu_name else " ms\n") == 4
    assert (gpu_name or "Running on NumPy instead") in process.stdout
    assert float(re.search(r"matches, ([\d.]+)% within 10 px", process.stdout)[1]) > 90
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("demo.png", "matches.png"))
