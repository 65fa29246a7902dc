"""`pycudaops new`, and the commands on the files that it writes."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from pycudaops.cli import main
from pycudaops.testing.selftest.targets import find_declarations

X = np.arange(12, dtype=np.float32)


def invoke(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "my layers (é) $HOME").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert invoke("new", "Gain").exit_code == 0
    yield folder
    for name in [name for name in sys.modules if name.rstrip("_") == "gain"]:
        del sys.modules[name]


@pytest.fixture
def selftest(gpu_name):
    return lambda *arguments: invoke("selftest", "gain.py", *arguments, *["--emulate"] * (gpu_name is None))


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def test_the_new_layer_passes_the_selftest(selftest):
    (layer,) = json.loads(selftest("--json").stdout)["layers"]
    assert (layer["layer"], layer["cases"], layer["failures"]) == ("Gain", 14, [])
    assert json.loads(selftest("--json", "--random", "3").stdout)["layers"][0]["cases"] == 3


def test_an_edit_takes_effect_for_the_next_new_layer(device):
    gain = find_declarations("gain.py")[0].layer
    old, x = gain(2), device.upload(X)
    np.testing.assert_array_equal(device.download(old.fprop(x)), 2 * X)
    edit("gain.cu", "factor * values[i]", "factor + values[i]")
    np.testing.assert_array_equal(device.download(gain(2).fprop(x)), 2 + X)
    np.testing.assert_array_equal(device.download(old.fprop(x)), 2 * X)


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        (("gain.py", "return self.factor * dy", "return -self.factor * dy"), 1, "bprop(float16[3, 1000]): element"),
        (("gain.py", '"gain_forward"', '"gain"'), 1, "gain.cu: there is no such kernel"),
        (("gain.py", "x has type int64", "x is odd"), 1, "a bad call must raise TypeError with 'x is odd'"),
        (("gain.cu", "using T = ELEMENT;", "using T = ELEMENT"), 1, "gain.cu"),
        (("gain.py", "THREADS = 256", "THREADS = threads"), 3, "NameError: name 'threads' is not defined"),
        (
            ("gain.py", "DECLARATION = Declaration(\n    Gain,\n    cases,", "_ = dict("),
            3,
            "has no pycudaops.extend.Decl",
        ),
    ],
    ids=["reference", "plan", "bad call", "CUDA", "Python", "no declaration"],
)
@pytest.mark.slow
def test_the_selftest_explains_a_fault(selftest, change, status, message):
    edit(*change)
    result = selftest()
    assert (result.exit_code, message in result.output) == (status, True), result.output


def test_bench_times_it(gpu):
    (layer,) = json.loads(invoke("bench", "gain.py", "--json", "--no-peers").stdout)["layers"]
    assert [0 < row["share"] < 1.2 for row in layer["rows"]] == [True] * 4
    assert list(layer["host_us"]) == ["fprop", "bprop"]


@pytest.mark.parametrize("kept", ["gain.cu", "gain.py"])
def test_nothing_is_overwritten_or_half_written(folder, kept):
    for path in folder.iterdir():
        path.unlink()
    Path(kept).write_text("mine")
    result = invoke("new", "Gain")
    assert (result.exit_code, f"{kept}: File exists" in result.stderr) == (1, True)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {kept: "mine"}


@pytest.mark.parametrize(
    "name", ["../Gain", "2x", "", "A B", "None", "Pass", "Random", "Layer", "Op", "THREADS", "Größe"]
)
def test_a_name_that_would_not_work_is_refused(folder, name):
    assert invoke("new", name).exit_code == 2
    assert len(list(folder.iterdir())) == 2


def test_files_are_named_in_snake_case(folder):
    assert invoke("new", "SoftGain2D").exit_code == 0
    assert find_declarations(str(folder / "soft_gain2_d.py"))[0].layer.__name__ == "SoftGain2D"
