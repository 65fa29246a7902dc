"""`pycudaops deepmatching`, as a pipeline calls it."""

import os
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from pycudaops.cli import main
from pycudaops.files.images import read_image
from pycudaops.matching import Matcher
from pycudaops.testing.cases.scenes import moved_pair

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
    ("options", "turns", "max_scale"),
    [
        ("", [0], 1),
        ("-max_scale 1", range(8), 1),
        ("-scale 2.5", range(8), 2.5),
        ("-rot_range 0 360", range(8), 4),
        ("-rot_range 0 0", [0], 4),
        ("-rot 10 20", [0], 4),
        ("-rot_range -40 40 -max_scale 1", [0, 1, 7], 1),
        ("-rot_range 80 100", [6], 4),
        ("-rot_range 300 400", [0, 1, 7], 4),
        ("-rot_range 0 1e300", range(8), 4),
    ],
)
def test_either_option_turns_on_both_searches(monkeypatch, options, turns, max_scale):
    asked = []
    monkeypatch.setattr(Matcher, "_match", lambda self, *_, names: asked.append(self) or np.empty((0, 6)))
    assert run("deepmatching", "a.ppm", "b.ppm", *options.split()).exit_code == 0
    assert (asked[0]._turns, asked[0].max_scale) == (list(turns), max_scale)


def matches(*options):
    return np.loadtxt(run("deepmatching", "a.ppm", "b.ppm", *options).stdout.splitlines())


@pytest.mark.parametrize("options", ["-max_scale 1", "-rot_range 90 90", "-rot_range -270 -225 -max_scale 1.5"])
def test_b_is_a_turned_anticlockwise(options):
    Image.fromarray(np.rot90(A)).save("b.ppm")
    rows = matches(*options.split())
    assert len(rows) > 50
    assert (np.hypot(rows[:, 2] - rows[:, 1], rows[:, 3] - (A.shape[1] - rows[:, 0])) <= 2).mean() > 0.95


def test_the_radius_is_in_pixels_of_the_images():
    np.testing.assert_array_equal(matches("-ngh_rad", "0", "-nlpow", "1.4"), matches())
    near, nearer = (rows[:, 2:4] - rows[:, :2] for rows in (matches("-ngh_rad", radius) for radius in ("9", "8")))
    assert (np.median(near, axis=0).tolist(), np.hypot(*near.T).max() <= 9) == ([8, 4], True)
    assert np.hypot(*nearer.T).max() <= 8
    assert (
        run("match", "a.ppm", "b.ppm", "--max-motion", "9").stdout
        == run("deepmatching", "a.ppm", "b.ppm", "-ngh_rad", "9").stdout
    )


def test_resize_gives_coordinates_in_the_originals():
    Image.fromarray(B).resize((288, 160)).save("b.ppm")
    rows = matches("-resize", "192", "80")
    assert len(rows) > 150
    assert np.median(rows[:, 2:4] / (3, 2) - rows[:, :2], axis=0).tolist() == [8, 4]


def test_a_jpegs_turn_is_ignored():
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(A).save("a.ppm", "JPEG", quality=95, exif=exif)
    rows = matches()
    assert np.median(rows[:, 2:4] - rows[:, :2], axis=0).tolist() == [8, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["b.ppm", "-ngh_rad", "5", "-max_scale", "1"], "-ngh_rad cannot be used with"),
        (["b.ppm", "-ngh_rad", "-5"], "-ngh_rad"),
        (["b.ppm", "-nlpow", "1.6"], "only 1.4"),
        (["b.ppm", "-resize", "0", "9"], "-resize"),
        (["b.ppm", "-resize", "20000", "20000"], "at most 100 megapixels"),
        (["b.ppm", "-verbose"], "-verbose"),
        (["b.ppm", "-R", "-1"], "-1 is not in the range"),
        (["b.ppm", "-R", "4"], "must be at least 128 a side"),
        (["b.ppm", "-rot_range", "45", "0"], "FROM <= TO"),
        (["b.ppm", "-rot_range", "nan", "inf"], "FROM <= TO"),
        (["b.ppm", "-max_scale", "0.5"], "0.5 is not in the range"),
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
def test_deep_frames_keep_their_levels(kind, white):
    levels = np.random.default_rng(0).integers(white + 1, size=(9, 7, 3 if kind == 6 else 1))
    data = f"P{kind} 7 9 {white}\n".encode() + levels.astype(">u2" if white > 255 else "u1").tobytes()
    (path := Path("deep")).write_bytes(data)
    np.testing.assert_array_equal(
        np.atleast_3d(read_image(path)), np.rint(levels / white * (65535 if white > 255 else 255))
    )
    path.write_bytes(data[:-1])
    with pytest.raises(ValueError, match="deep is cut short"):
        read_image(path)


def test_start_loads_only_what_it_needs(python):
    program = """
import sys
from pycudaops.cli import main
main(["deepmatching", "a.ppm", "b.ppm", "-out", "m"], standalone_mode=False)
unused = {"scipy.sparse", "scipy.ndimage", "scipy.spatial", "rich", "distributed", "torch", "tifffile", "imagecodecs"}
assert not unused & set(sys.modules)
"""
    process = python("-c", program, cwd=Path.cwd())
    assert (process.returncode, Path("m").exists()) == (0, True), process.stderr
