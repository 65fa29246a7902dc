import dataclasses
import json
from functools import partial

import pytest
from click.testing import CliRunner

from pycudaops import NearestUpsample
from pycudaops.cli import main
from pycudaops.testing.cases.images import image_benchmarks
from pycudaops.testing.declarations import nearest_upsample
from pycudaops.testing.timing import benchmark


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def declared(folder, cases):
    (path := folder / "declared.py").write_text(
        "import dataclasses\nfrom pycudaops.testing.declarations import nearest_upsample as ours\n"
        f"DECLARATION = dataclasses.replace(ours.DECLARATION, cases=lambda: {cases})"
    )
    return path


@pytest.mark.slow
def test_selftest_passes_and_says_where_it_ran(tmp_path):
    result = invoke("selftest", path := declared(tmp_path, "ours.DECLARATION.tiny"), "--emulate")
    assert result.exit_code == 0
    assert all(text in result.stdout for text in ("NearestUpsample", " 2 ", "host emulation", "pass"))
    report = json.loads(invoke("selftest", path, "--emulate", "--json").stdout)
    assert (report["passed"], report["layers"][0]["cases"], report["layers"][0]["failures"]) == (True, 2, [])


@pytest.mark.slow
def test_selftest_runs_random_cases_of_every_layer(gpu_name):
    report = json.loads(
        invoke("selftest", "--random", 2, "--seed", 5, "--json", *["--emulate"] * (not gpu_name)).stdout
    )
    assert {(layer["cases"], *layer["failures"]) for layer in report["layers"]} == {(2,)}


def test_selftest_never_passes_with_nothing_run(tmp_path):
    assert invoke("selftest", declared(tmp_path, "[]"), "--emulate").exit_code == 1
    result = invoke("selftest", "Nearest", "--emulate")
    assert result.exit_code == 2
    assert "'Nearest' is not one of" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["selftest"], {"STUB_DEVICES": 0}, "no GPU"),
        (["bench"], {"STUB_DEVICES": 0}, "no GPU"),
        (["selftest", "--emulate"], {"PATH": "/absent"}, "g++"),
        (["setup-gpu"], {"STUB_VERSION": 12040}, "needs CUDA 12"),
    ],
)
def test_exit_3_names_what_is_missing(python, stub_driver, arguments, variables, message):
    process = python("-m", "pycudaops", *arguments, LD_LIBRARY_PATH=stub_driver, **variables)
    assert (process.returncode, process.stdout) == (3, "")
    assert message in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.slow
def test_info(python, stub_driver, tmp_path):
    lines = python("-m", "pycudaops", "info", LD_LIBRARY_PATH=stub_driver, PYCUDAOPS_CACHE_DIR=tmp_path).stdout
    assert all(text in lines for text in ("1: Stub card 1, sm_90", "CUDA 13.0", "nvcc", "PyCUDA", f"{tmp_path}, 1 k"))
    assert "work together  yes" in lines
    assert "missing" not in lines
    process = python("-m", "pycudaops", "info", LD_LIBRARY_PATH=stub_driver, PATH="/absent")
    assert process.returncode == 0
    assert "missing: the host compiler, g++, was not found. Install it" in process.stdout


def test_bench_prints_and_plots_a_report(monkeypatch, tmp_path):
    rows = [benchmark.Timing("a row", 0.1, 0.125, 0.8, {"eager": 0.5})]
    report = benchmark.Report("A card", 3000, "2.11", [benchmark.LayerTimings("A layer", 0.8, {"fprop": 9}, rows)])
    monkeypatch.setattr(benchmark, "run", lambda *arguments, **keywords: report)
    result = invoke("bench", "--plot", tmp_path / "chart.png")
    assert "a row 0.100 0.125 80% 0.500" in " ".join(result.stdout.split())
    assert [path.read_bytes()[:4] for path in tmp_path.iterdir()] == [b"\x89PNG"]


@pytest.mark.parametrize(("name", "message"), [("chart.txt", "must end in"), ("absent/chart.png", "not a folder")])
def test_bench_checks_the_plots_path_first(tmp_path, name, message):
    result = invoke("bench", "--plot", tmp_path / name)
    assert result.exit_code == 2
    assert message in result.stderr


def test_bench_on_the_gpu(gpu, monkeypatch):
    rows = partial(image_benchmarks, NearestUpsample(), "small", (4, 3, 8, 8), "float32", lambda method: {})
    smaller = dataclasses.replace(nearest_upsample.DECLARATION, benchmarks=rows)
    monkeypatch.setattr(nearest_upsample, "DECLARATION", smaller)
    (layer,) = json.loads(invoke("bench", "NearestUpsample", "--json", "--no-peers").stdout)["layers"]
    assert [0 < row["floor_ms"] < row["ms"] for row in layer["rows"]] == [True, True]
