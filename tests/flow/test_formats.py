"""Flow's files, and its colours."""

import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from pycudaops.flow import colour_flow, read_flow, write_flow

FLOW = (np.random.default_rng(0).integers(-32768, 32768, (5, 7, 2)) / 64).astype(np.float32)
HOLED = FLOW.copy()
HOLED[1, 2] = np.nan


@pytest.mark.parametrize("name", ["a.flo", "a.png", "a.npy", "a.pfm", "A.FLO"])
def test_round_trip(tmp_path, name):
    given = np.asfortranarray(FLOW, np.float64)
    given[1, 2, 0] = np.inf
    write_flow(str(tmp_path / name), given)
    found = read_flow(tmp_path / name)
    np.testing.assert_array_equal(found, HOLED, strict=True)
    assert found.flags.writeable


def test_opencv_reads_ours_and_we_read_its(tmp_path):
    flo, png = str(tmp_path / "a.flo"), str(tmp_path / "a.png")
    write_flow(flo, HOLED)
    np.testing.assert_array_equal(theirs := cv2.readOpticalFlow(flo), np.nan_to_num(HOLED, nan=1e10))
    cv2.writeOpticalFlow(flo, theirs[::-1].copy())
    np.testing.assert_array_equal(read_flow(flo), HOLED[::-1])

    write_flow(png, HOLED)
    stored = cv2.imread(png, cv2.IMREAD_UNCHANGED)  # blue, green, red
    np.testing.assert_array_equal(stored[..., 0], ~np.isnan(HOLED[..., 0]))
    np.testing.assert_array_equal(stored[..., :0:-1], np.nan_to_num(HOLED * 64 + 32768))
    stored[0, :, 0] = 2  # hidden, but known
    cv2.imwrite(png, stored[::-1])
    np.testing.assert_array_equal(read_flow(png), HOLED[::-1])


def test_pfm_is_flying_things(tmp_path):
    """Its files have three channels and their bottom row first, as OpenCV takes them."""
    write_flow(path := tmp_path / "a.pfm", HOLED)
    np.testing.assert_array_equal(cv2.imread(str(path), cv2.IMREAD_UNCHANGED)[..., :0:-1], HOLED)
    stored = np.dstack([FLOW, np.zeros((5, 7))])[::-1]
    for header, dtype in ((b"PF\n7 5\n-1.000000\n", "<f4"), (b"PF\r\n7 5\r\n1.0\r\n", ">f4")):
        path.write_bytes(header + stored.astype(dtype).tobytes())
        np.testing.assert_array_equal(read_flow(path), FLOW, strict=True)


@pytest.mark.parametrize("motion", [512, -512.01, 1e9])
def test_motion_past_kittis_range_is_refused_and_the_file_is_kept(tmp_path, motion):
    path, far = tmp_path / "a.png", HOLED.copy()
    far[0, 0] = 512 - 1 / 64, -512
    write_flow(path, far)
    kept, far[3, 4, 1] = far.copy(), motion
    with pytest.raises(ValueError, match="1 pixels move past the 512 px"):
        write_flow(path, far)
    np.testing.assert_array_equal(read_flow(path), kept)


def _png_claiming(content, side):
    header = b"IHDR" + struct.pack(">2I", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.flo", lambda content: content[:-1], "claims 7 x 5"),
        ("a.flo", lambda content: content + bytes(8), "is longer"),
        ("a.flo", lambda content: content[:4] + struct.pack("<2i", 2**31 - 1, 2**31 - 1) + content[12:], "claims"),
        ("a.flo", lambda content: content[:4] + struct.pack("<2i", -7, -5) + content[12:], "claims -7"),
        ("a.flo", lambda content: b"", "PIEH"),
        ("a.png", lambda content: content[:-60], "damaged"),
        ("a.png", lambda content: _png_claiming(content, 9000), "claims 9000"),
        ("a.png", lambda content: content[:24] + b"\x08" + content[25:], "16-bit"),
        ("a.pfm", lambda content: content[:-1], "claims 7 x 5"),
        ("a.pfm", lambda content: content + bytes(12), "is longer"),
        ("a.pfm", lambda content: content.replace(b"7 5", b"99999 99999", 1), "claims 99999"),
        ("a.pfm", lambda content: b"Pf" + content[2:], "three channels"),
        ("a.npy", lambda content: content[:-1], "damaged"),
        ("a.npy", lambda content: content.replace(b"(5, 7, 2), }      ", b"(9999, 9999, 2), }"), "damaged"),
        ("a.npy", lambda content: content.replace(b"(5, 7, 2)", b"(2, 5, 7)"), "np.moveaxis"),
        ("a.npy", lambda content: content.replace(b"'<f4'", b"'|O8'"), "damaged"),
    ],
)
def test_damaged_files_are_refused(tmp_path, name, damage, message):
    write_flow(path := tmp_path / name, FLOW)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        read_flow(path)


def test_bad_arguments(tmp_path):
    for call, message in [
        (lambda: read_flow(tmp_path / "none.flo"), "cannot be read"),
        (lambda: read_flow("a.txt"), "must end in"),
        (lambda: write_flow(tmp_path / "a.flo", FLOW[0]), r"must be \(H, W, 2\)"),
        (lambda: write_flow(tmp_path / "none/a.flo", FLOW), "cannot be written"),
        (lambda: colour_flow(FLOW, scale=0), "scale is 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not list(tmp_path.iterdir())


def test_colours_are_middleburys():
    """The wheel is built here as the benchmark's paper has it, from 55 colours and an arctangent."""
    corners = np.array(
        [(255, 0, 0), (255, 255, 0), (0, 255, 0), (0, 255, 255), (0, 0, 255), (255, 0, 255), (255, 0, 0)]
    )
    wheel = np.concatenate(
        [np.linspace(*corners[i : i + 2], n, endpoint=False) for i, n in enumerate((15, 6, 4, 11, 13, 6))]
    )
    flow = np.random.default_rng(1).normal(0, 6, (40, 50, 2)).astype(np.float32)
    places = (np.arctan2(-flow[..., 1], -flow[..., 0]) / np.pi + 1) / 2 * 54
    full = np.stack([np.interp(places, range(55), channel) for channel in wheel.T], axis=-1)
    strength = np.linalg.norm(flow, axis=2, keepdims=True) / 10
    expected = np.where(strength <= 1, 255 - strength * (255 - full), 0.75 * full)
    assert np.abs(colour_flow(flow, scale=10) - expected).max() < 2


def test_default_scale_is_the_largest_known_motion():
    picture = colour_flow([[(4, 0), (2, 0), (0, 0), (np.nan, 0), (1e10, 1e10)]])
    assert picture.tolist() == [[[255, 0, 0], [255, 127, 127], [255, 255, 255], [0, 0, 0], [0, 0, 0]]]
    assert Image.fromarray(colour_flow(np.zeros((2, 2, 2)))).getcolors() == [(4, (255, 255, 255))]
