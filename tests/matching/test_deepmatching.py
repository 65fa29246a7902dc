"""`pycudaops deepmatching`, as a pipeline calls it."""

import os
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from pycudaops.cli import main
from pycudaops.files.images import read_image
from pycudaops.matching import search
from pycudaops.testing.matcher_timings import moved_pair

A, B = moved_pair(96, 80, (8, 4))


@pytest.fixture(autouse=True)
def _pair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(A).save("a.ppm"), Image.fromarray(B).save("b.ppm")


def run(*arguments):
    return CliRunner().invoke(main, list(arguments))


@pytest.mark.parametrize(("options", "factor"), [([], 2), (["-R", "0"], 1), (["-downscale", "2"], 4)])
def test_downscale_is_an_exponent(options, factor):
    result = run("deepmatching", "a.ppm", "b.ppm", *options)
    assert result.stdout == run("match", "a.ppm", "b.ppm", "--downscale", str(factor)).stdout
    rows = np.loadtxt(result.stdout.splitlines())
    assert (rows.shape[1], np.median(rows[:, 2:4] - rows[:, :2], axis=0).tolist()) == (6, [8, 4])


def test_out_takes_any_name_and_other_options_change_nothing():
    expected = run("deepmatching", "a.ppm", "b.ppm").stdout
    idle = ["-nt", "0", "-mem", "1", "-v", "-png_settings", "-jpg_settings", "-improved_settings"]
    for name in ("-matches", "m.flo"):
        result = run("deepmatching", *idle, "a.ppm", "b.ppm", "-out", name)
        assert (result.exit_code, result.stdout, Path(name).read_text()) == (0, "", expected)
    assert run("deepmatching", "a.ppm", "b.ppm", "-out", "/dev/stdout").stdout == expected


def test_out_may_be_a_pipe():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        assert run("deepmatching", "a.ppm", "b.ppm", "-out", "pipe").exit_code == 0
        assert pipe.read() == run("deepmatching", "a.ppm", "b.ppm").stdout
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize(
    ("least", "most", "turns"),
    [
        (0, 360, range(8)),
        (0, 0, [0]),
        (-45, 50, [0, 1, 7]),
        (80, 100, [2]),
        (300, 400, [0, 7]),
        (10, 20, []),
        (45, 0, []),
    ],
)
def test_turns_in_a_range(least, most, turns):
    assert search.turns_between(least, most) == list(turns)


@pytest.mark.parametrize("options", [["0", "360"], ["90", "90"], ["-270", "-225", "-max_scale", "1.5"]])
def test_rot_range_finds_a_turned_image(options):
    Image.fromarray(np.rot90(A, -1)).save("b.ppm")
    rows = np.loadtxt(run("deepmatching", "a.ppm", "b.ppm", "-rot_range", *options).stdout.splitlines())
    assert len(rows) > 50
    assert (np.hypot(rows[:, 2] - (len(A) - rows[:, 1]), rows[:, 3] - rows[:, 0]) <= 2).mean() > 0.95


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["b.ppm", "-ngh_rad", "5"], "-ngh_rad"),
        (["b.ppm", "-verbose"], "-verbose"),
        (["b.ppm", "-R", "-1"], "-1 is not in the range"),
        (["b.ppm", "-R", "4"], "must be at least 128 a side"),
        (["b.ppm", "-rot_range", "10", "20"], "multiple of 45"),
        (["b.ppm", "-rot_range", "nan", "inf"], "multiple of 45"),
        (["b.ppm", "-max_scale", "0.5"], "max_scale is 0.5"),
        (["b.ppm", "-out", "a.ppm"], "is one of the images"),
        (["b.ppm", "-out"], "requires an argument"),
        (["none.ppm"], "none.ppm cannot be read"),
        ([], "Missing argument 'B'"),
    ],
)
def test_standard_output_is_empty_on_failure(arguments, message):
    result = run("deepmatching", "a.ppm", *arguments)
    assert (result.exit_code != 0, result.stdout) == (True, "")
    assert message in result.stderr


@pytest.mark.parametrize("kind", [5, 6])
@pytest.mark.parametrize("white", [100, 1023, 65535])
def test_deep_frames_have_pillows_levels(kind, white):
    levels = np.random.default_rng(0).integers(white + 1, size=(9, 7, 3 if kind == 6 else 1))
    data = f"P{kind} 7 9 {white}\n".encode() + levels.astype(">u2" if white > 255 else "u1").tobytes()
    (path := Path("deep")).write_bytes(data)
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_image(path).squeeze(), np.asarray(image))
    path.write_bytes(data[:-1])
    with pytest.raises(ValueError, match="deep is cut short"):
        read_image(path)


def test_start_loads_only_what_it_needs(python):
    program = """
import sys
from pycudaops.cli import main
main(["deepmatching", "a.ppm", "b.ppm", "-out", "m"], standalone_mode=False)
assert not {"scipy.sparse", "scipy.ndimage", "scipy.spatial", "rich", "distributed", "torch"} & set(sys.modules)
"""
    process = python("-c", program, cwd=Path.cwd())
    assert (process.returncode, Path("m").exists()) == (0, True), process.stderr
