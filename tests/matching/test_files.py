"""`pycudaops match`, on files as people have them."""

import errno
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from pycudaops.cli import main
from pycudaops.flow import read_flow
from pycudaops.matching import Matcher, densify, engines
from pycudaops.testing.cases.scenes import moved_pair

A, B = (Image.fromarray(image).quantize(200).convert("RGB") for image in moved_pair(88, 64, (6, 4)))


@pytest.fixture(autouse=True)
def _pair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    A.save("a.png"), B.save("b.png")


@pytest.fixture
def match(gpu_name):
    return lambda *arguments: CliRunner().invoke(main, ["match", *arguments, "--device", "gpu" if gpu_name else "cpu"])


def test_the_four_formats(match, matcher):
    matches = matcher().match(np.asarray(A), np.asarray(B))
    result = match("a.png", "b.png", *(f"-o{name}" for name in ("m.txt", "m.NPZ", "m.flo", "m.png")))
    assert (result.exit_code, result.output) == (0, "")
    assert match("a.png", "b.png").stdout == Path("m.txt").read_text()
    assert all(field.isdigit() for line in Path("m.txt").read_text().splitlines() for field in line.split(" ")[:4])
    np.testing.assert_allclose(
        np.loadtxt("m.txt"), np.pad(matches + np.array([0.5, 0.5, 0.5, 0.5, 0]), [(0, 0), (0, 1)]), rtol=1e-5
    )
    with np.load("m.NPZ") as stored:
        np.testing.assert_array_equal(stored["corres"], np.pad(matches, [(0, 0), (0, 1)]))
    assert struct.unpack_from("<f2i", Path("m.flo").read_bytes()) == (202021.25, 88, 64)
    np.testing.assert_array_equal(np.fromfile("m.flo", "<f4")[3:].reshape(64, 88, 2), densify(matches, np.asarray(A)))
    with Image.open("m.png") as sheet:
        warped = np.asarray(sheet)[-70:-6, -94:-6]
    assert np.abs(warped[8:-8, 8:-8] - np.asarray(B, float)[12:-4, 14:-2]).mean() < 2
    assert len(list(Path().iterdir())) == 6


def turned(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def deep(image):
    return np.asarray(image).astype(np.uint16) * 257


def deep_netpbm(image, path):
    header = f"P{5 if image.mode == 'L' else 6}\n# a comment\n{image.width} {image.height}\n65535\n"
    Path(path).write_bytes(header.encode() + deep(image).astype(">u2").tobytes())


FORMS = [
    ("RGB", "à côté.ppm", Image.Image.save),
    ("RGB", "lzw.tif", lambda image, path: image.save(path, compression="tiff_lzw")),
    ("RGB", "alpha.png", lambda image, path: image.convert("RGBA").save(path)),
    ("RGB", "palette.png", lambda image, path: image.quantize(256).save(path, transparency=bytes([255] * 9 + [254]))),
    ("RGB", "cmyk.tif", lambda image, path: image.convert("CMYK").save(path)),
    ("RGB", "turned.png", turned),
    ("RGB", "turned.tif", turned),
    ("RGB", "deep.ppm", deep_netpbm),
    ("RGB", "png.jpg", lambda image, path: image.save(path, "PNG")),
    ("L", "grey.pgm", Image.Image.save),
    ("L", "as colour.png", lambda image, path: image.convert("RGB").save(path)),
    ("L", "alpha.png", lambda image, path: image.convert("LA").save(path)),
    ("L", "deep.png", lambda image, path: Image.fromarray(deep(image)).save(path)),
    ("L", "deep.tif", lambda image, path: Image.fromarray(deep(image).astype(">u2")).save(path)),
    ("L", "deep.pgm", deep_netpbm),
    ("L", "float.tif", lambda image, path: image.convert("F").save(path)),
]


@pytest.mark.parametrize(("mode", "name", "save"), FORMS, ids=[f"{mode} {name}" for mode, name, _ in FORMS])
def test_each_lossless_form_gives_the_same_matches(match, mode, name, save):
    if name == "lzw.tif":
        pytest.importorskip("imagecodecs")
    A.convert(mode).save("a.png")
    save(A.convert(mode), name)
    result = match(name, "b.png")
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout == match("a.png", "b.png").stdout != ""


@pytest.mark.parametrize("mode", ["RGB", "CMYK", "L"])
def test_a_turned_jpeg(match, mode):
    turned(A.convert(mode), "a.jpg")
    rows = np.loadtxt(match("a.jpg", "b.png").stdout.splitlines())
    assert np.median(rows[:, 2:4] - rows[:, :2], axis=0).tolist() == [6, 4]


def refused(match, message, *arguments):
    Path("old.txt").write_text("kept")
    before = set(Path().iterdir())
    result = match(*arguments, "-o", "old.txt")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.output
    assert message in result.stderr
    assert (Path("old.txt").read_text(), set(Path().iterdir())) == ("kept", before)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "ppm"])
@pytest.mark.parametrize("share", [0, 0.002, 0.01, 0.5, 0.95])
def test_a_file_cut_short(match, suffix, share):
    A.save(path := Path(f"cut.{suffix}"))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    refused(match, "cut short", "a.png", str(path))


def png_header(side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">2I5B", side, side, 8, 0, 0, 0, 0)) + chunk(b"IDAT")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"x1 y1 x2 y2\n", "is not an image"),
        (png_header(10001), "has more than 100 megapixels"),
        (png_header(60000), "has more than 100 megapixels"),
        (b"P5 12 40 255\n" + bytes(480), "is 12 x 40, but must be at least 16 a side"),
    ],
    ids=["text", "large", "huge", "small"],
)
def test_a_file_that_cannot_be_matched(match, content, message):
    Path("bad").write_bytes(content)
    refused(match, f"bad {message}", "bad", "b.png")


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("none.png cannot be read (No such file", ["none.png", "b.png"]),
        (". cannot be read (Is a directory", [".", "b.png"]),
        ("m.csv must end in one of", ["a.png", "b.png", "-o", "m.csv"]),
        ("no/m.txt cannot be written", ["a.png", "b.png", "-o", "no/m.txt"]),
        ("b.png is one of the images", ["a.png", "b.png", "-o", "b.png"]),
    ],
)
def test_bad_arguments(match, message, arguments):
    refused(match, message, *arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--downscale 0", "downscale is 0"),
        ("--downscale half", "a whole number, or auto"),
        ("--max-scale nan", "max_scale is nan"),
        ("--max-rotation -45", "max_rotation is -45"),
        ("--max-motion -1", "max_motion is -1"),
        ("--max-motion 9 --max-scale 2", "in a search"),
    ],
)
def test_a_bad_option_has_status_2(match, options, message):
    result = match("a.png", "b.png", *options.split())
    assert (result.exit_code, result.stdout, message in result.stderr) == (2, "", True)


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ("--max-rotation 30", "steps of 45"),
        ("--max-scale 1.2", "steps of 1.41"),
        ("--downscale auto", ""),
        ("-o -", ""),
    ],
)
def test_options_that_change_nothing_here(match, options, note):
    result = match("a.png", "b.png", *options.split())
    assert (result.stdout, bool(result.stderr)) == (match("a.png", "b.png").stdout, bool(note))
    assert note in result.stderr


def test_nan_in_a_file_is_named(match):
    Image.fromarray(np.where(np.eye(64, 88), np.nan, 1).astype(np.float32)).save("nan.tif")
    refused(match, "nan.tif holds NaN", "nan.tif", "b.png")


def test_a_job_too_large(match, monkeypatch):
    for engine in (engines.HostEngine, engines.DeviceEngine):
        monkeypatch.setattr(engine, "bytes_free", lambda self: 2 * 10**9)
    Image.new("L", (4000, 3000)).save("large.png")
    refused(match, "fits", "large.png", "large.png")


def test_a_full_disk_leaves_every_output_as_it_was(match, monkeypatch):
    def sync_flow_only(file):
        if not Path(file.name).read_bytes().startswith(b"PIEH"):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", sync_flow_only)
    refused(match, "old.txt cannot be written (No space left", "a.png", "b.png", "-o", "new.flo")


def test_no_matches_give_unknown_flow_a_picture_and_one_warning(match, monkeypatch):
    monkeypatch.setattr(Matcher, "_match", lambda *arguments, names: np.empty((0, 6), np.float32))
    result = match("a.png", "b.png", "-o", "m.flo", "-o", "m.png", "-o", "m.txt")
    assert (result.exit_code, result.stderr.count("the flow is unknown")) == (0, 1)
    assert np.isnan(read_flow("m.flo")).all()
    assert not np.asarray(Image.open("m.png"))[-50:-10, np.r_[10:90, 104:184]].any()  # the flow, and the warped image
    assert Path("m.txt").read_text() == ""


def test_asking_for_a_missing_gpu(gpu_name):
    result = CliRunner().invoke(main, ["match", "a.png", "b.png", "--device", "gpu"])
    assert result.exit_code == (0 if gpu_name else 3)


@pytest.mark.slow
def test_the_scoring_script(python, request):
    np.savez("truth.npz", flow=np.broadcast_to(np.float32([6, 4]), (64, 88, 2)))
    process = python(request.config.rootpath / "scripts/score.py", Path.cwd(), "--device", "cpu")
    assert process.returncode == 0, process.stderr
    assert min(map(float, process.stdout.splitlines()[2].split("|")[3:6])) > 0.9
