"""Mistakes that are planted in the guide's layer. The self-test must fail each by name, and pass what is right."""

import json
import sys
from pathlib import Path
from unittest import SkipTest

import pytest
from click.testing import CliRunner

from pycudaops.cli import main
from pycudaops.testing import check_layers
from tests.guide import examples_of_the_new_layer

pytestmark = pytest.mark.slow

TWO_CASES = 'lambda: [case("fprop", 5, 300, "float32"), case("bprop", 5, 300, "float32")]'
FORWARD, BACKWARD = "AddNorm(eps=1e-06).fprop(float32[5, 300]): ", "AddNorm(eps=1e-06).bprop(float32[5, 300]): "
SUM = "    dweight[c] = sum;"


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Writes the layer into a package, with pairs of old and new text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(*changes, cases=TWO_CASES):
        files, _ = examples_of_the_new_layer()
        for old, new in (*changes, ("Declaration(AddNorm, cases", f"Declaration(AddNorm, {cases}")):
            (name,) = [name for name, text in files.items() if old in text]
            files[name] = files[name].replace(old, new)
        Path("norms").mkdir(exist_ok=True)
        for name, text in {**files, "__init__.py": "", "sizes.py": "BLOCK = 256"}.items():
            Path("norms", name).write_text(text)

    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] == "norms"]:
        del sys.modules[name]


@pytest.fixture
def selftest(gpu_name):
    def run(*options, emulate=gpu_name is None):
        arguments = ["selftest", "norms/add_norm.py", "--json", *options, *["--emulate"] * emulate]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        return result.exit_code, json.loads(result.stdout)["layers"][0]

    return run


def assert_one_failure(outcome, case, *words):
    status, layer = outcome
    assert (status, len(layer["failures"])) == (1, 1), layer
    assert all(text in layer["failures"][0] for text in (case, *words)), layer["failures"][0]


MISTAKES = {
    "a gradient that is wrong in the kernel and in NumPy alike": (
        [("- normed * np.mean(", "- 0.99 * normed * np.mean("), ("along = block_sum(", "along = 0.99 * block_sum(")],
        [FORWARD, "the gradient of x in AddNormBackward.reference is wrong"],
    ),
    "the second result's gradient is dropped in both": (
        [("dx += 0 if dtotal is None else widen(dtotal)[0]", ""), ("(dtotal ? Real(dtotal[row + c]) : 0)", "0")],
        [FORWARD, "the gradient of x in"],
    ),
    "the weight's gradient lacks a factor in both": (
        [("np.sum(dy * normed, axis=0)", "np.sum(dy * total, axis=0)"), (" * scales[r];", ";")],
        [FORWARD, "the gradient of weight in"],
    ),
    "a mismatch in the second result": (
        [("* weight, total\n", "* weight, -total\n")],
        [FORWARD, "element (0, 0) of total is"],
    ),
    "scratch is one row short": (
        [("p.scratch(rows,", "p.scratch(rows - 1,")],
        [BACKWARD, "a write ", "add_norm_backward<<<"],
    ),
    "a write lands far away": (
        [(SUM, f"{SUM} dweight[1ll << 40] = 0;")],
        [BACKWARD, "weight_gradient<<<"],
    ),
    "a read lands far away": (
        [(SUM, "dweight[c] = dy[1ll << 40];")],
        [BACKWARD, "weight_gradient"],
    ),
    "a loop never ends": (
        [(SUM, "while (*(volatile char*)(dweight + c) != 77) *(volatile char*)(dweight + c) = sum > 0;")],
        [BACKWARD, "the kernel weight_gradient had not ended after 3 s"],
    ),
    "a wide index is wrong": (
        [(SUM, "dweight[c] = sum + WIDE_INDEX;")],
        [BACKWARD, "with WIDE_INDEX=1, element (0,) of dweight"],
    ),
    "a plan raises": (
        [("        if dweight:", "        if dwieght:")],
        [BACKWARD, "NameError: name 'dwieght'"],
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_fails_its_case_and_no_other(plant, selftest, name):
    changes, expected = MISTAKES[name]
    plant(*changes)
    assert_one_failure(selftest("--timeout", "3" if "never" in name else "60"), *expected)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (("of_warp[8]", "of_warp[7]"), "beyond the end of a shared or local array in add_norm<<<"),
        (("__device__ Real block_sum", "Real block_sum"), "calling a __host__ function"),
        (("using T = ELEMENT;", "using T = ELEMENT;\n#if WIDE_INDEX\nint wide\n#endif"), "with WIDE_INDEX=1, "),
    ],
    ids=["a shared array is too small", "a missing __device__", "a syntax error under WIDE_INDEX"],
)
def test_emulation_finds(plant, selftest, change, words):
    plant(change)
    status, layer = selftest(emulate=True)
    assert (status, len(layer["failures"]), words in layer["failures"][0]) == (1, 2, True), layer


def test_what_emulation_lacks_is_one_line_and_no_pass(plant, selftest):
    groups = '#include <cooperative_groups.h>\n#include "index.cuh"'
    plant(('#include "index.cuh"', groups), ("__syncthreads();", "cooperative_groups::this_thread_block().sync();"))
    status, layer = selftest(emulate=True)
    lines = [f"{case}add_norm.cu compiled, and needs a GPU to run" for case in (FORWARD, BACKWARD)]
    assert (status, layer["failures"], layer["not_run"]) == (3, [], lines)
    with pytest.raises(SkipTest, match="needs a GPU"):
        check_layers("norms.add_norm", emulate=True)


def test_a_layer_in_a_package_is_tested_from_pytest(plant):
    relative = "import numpy as np", "import numpy as np\nfrom .sizes import BLOCK"
    plant(relative)
    check_layers("norms.add_norm")
    plant(relative, (SUM, "dweight[c] = -sum;"))
    with pytest.raises(AssertionError, match=r"bprop.*element \(0,\) of dweight"):
        check_layers(Path("norms/add_norm.py"))


def test_a_gradient_may_be_meant_to_differ(plant, selftest):
    plant(*MISTAKES["the weight's gradient lacks a factor in both"][0], cases=f"{TWO_CASES}, check_gradient=False")
    assert selftest()[0] == 0


def test_bench_repeats_the_batch_alone_and_goes_on_after_a_failure(plant, gpu):
    rows = [f'Benchmark("{method}", case("{method}", 64, 64, "float32"), repeats=32)' for method in ("fprop", "bprop")]
    rows.insert(0, 'Benchmark("integers", case("fprop", 64, 64, "int32"))')
    plant(("import Case,", "import Benchmark, Case,"), cases=f"cases, benchmarks=lambda: [{', '.join(rows)}]")
    result = CliRunner().invoke(main, ["bench", "norms.add_norm", "--json", "--no-peers"], catch_exceptions=False)
    assert [row["row"] for row in json.loads(result.stdout)["layers"][0]["rows"]] == ["fprop", "bprop"]
    assert (result.exit_code, "AddNorm, integers: AddNorm: x has type int32" in result.stderr) == (1, True)
