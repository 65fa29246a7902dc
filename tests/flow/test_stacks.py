"""Clips that are no videos: stacks of pages, animations, and folders of images."""

from fractions import Fraction

import numpy as np
import pytest
import tifffile
from PIL import Image

from pycudaops.files.clips import open_clip
from pycudaops.files.images import read_image
from tests.flow.clips import encode_still, pan, read

FRAMES = np.array(pan(5))
GREY = FRAMES[..., 0].astype(np.uint16) * 16


def with_pillow(form, **options):
    first, *others = map(Image.fromarray, FRAMES)
    return lambda path: first.save(path, form, save_all=True, append_images=others, **options)


def page_by_page(path):
    with tifffile.TiffWriter(path) as file:
        for frame in FRAMES:
            file.write(frame, subifds=1, compression="zlib")
            file.write(frame[::2, ::2], subfiletype=1)


STACKS = {
    "Pillow's TIFF": (FRAMES, with_pillow("TIFF", compression="tiff_lzw")),
    "pyramids": (FRAMES, page_by_page),
    "tifffile's": (GREY, lambda path: tifffile.imwrite(path, GREY)),
    "ImageJ": (GREY, lambda path: tifffile.imwrite(path, GREY, imagej=True, metadata={"axes": "TYX"})),
    "ImageJ's large form": (GREY, lambda path: tifffile.imwrite(path, GREY, imagej=True, truncate=True, byteorder=">")),
    "OME": (GREY, lambda path: tifffile.imwrite(path, GREY, ome=True, metadata={"axes": "TYX"})),
    "volume": (GREY, lambda path: tifffile.imwrite(path, GREY, volumetric=True, tile=(16, 16))),
    "WebP": (FRAMES, with_pillow("WEBP", lossless=True)),
}


@pytest.mark.parametrize("name", STACKS)
def test_a_stack_is_a_clip(tmp_path, name):
    expected, save = STACKS[name]
    save(path := tmp_path / "stack")
    clip = open_clip(path)
    assert not clip.faults
    np.testing.assert_array_equal(read(clip.frames), expected)
    np.testing.assert_array_equal(read(clip.frames[2::2]), expected[2::2])


@pytest.mark.parametrize("name", ["Pillow's TIFF", "pyramids", "tifffile's", "ImageJ", "ImageJ's large form"])
def test_a_stack_that_is_cut_short(tmp_path, name):
    expected, save = STACKS[name]
    save(path := tmp_path / "stack")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * 0.7)])
    clip = open_clip(path)
    assert clip.faults == {len(clip.frames): f"{path} is cut short"}
    np.testing.assert_array_equal(read(clip.frames[:3]), expected[:3])
    with pytest.raises(ValueError, match="pages"):
        read_image(path)


def test_a_hyperstack_is_refused(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.stack([GREY] * 2, axis=1), imagej=True, metadata={"axes": "TCYX"})
    with pytest.raises(ValueError, match=r"5 \(time\) by 2 \(channel\)"):
        open_clip(path)


def test_an_animation_has_its_mean_rate(tmp_path):
    with_pillow("WEBP", duration=[50, 100, 150, 50, 50])(path := tmp_path / "a.webp")
    assert open_clip(path).rate == Fraction(25, 2)


@pytest.mark.parametrize(
    ("codec", "pixels", "frames"),
    [("exr", "gbrpf32le", FRAMES / np.float32(64)), ("dpx", "rgb48le", FRAMES * np.uint16(257))],
    ids=["EXR", "DPX"],
)
def test_a_folder_of_renders(tmp_path, codec, pixels, frames):
    for number, frame in enumerate(frames):
        (tmp_path / f"shot.{number}.{codec.upper()}").write_bytes(encode_still(frame, codec, pixels))
    np.testing.assert_array_equal(read(open_clip(tmp_path).frames), frames)


def listed(folder, names):
    for name in names:
        (folder / name).touch()
    return open_clip(folder)


def test_depth_passes_beside_pictures_are_no_frames(tmp_path):
    clip = listed(tmp_path, ["image_1.png", "image_2.png", "depth_1.exr", "depth_2.exr"])
    assert [frame.path.name for frame in clip.frames] == ["image_1.png", "image_2.png"]


@pytest.mark.parametrize(
    ("stems", "after_gaps"),
    [
        ("shot.1001 shot.1002 shot.1004", [3]),
        ("1 3 4", [2]),
        ("8 9 10 11", []),
        ("f0 f5 f10 f20 f25 f40", [4, 6]),
        ("cam2_08_v1 cam2_09_v1 cam2_11_v1 cam2_12_v1 cover", [3]),
        ("1000 1033 1067 1100 1167 1200", [5]),
        ("1 3 10 30 100 300", []),
        ("1 9", []),
        ("a1 b2 c4", []),
    ],
)
def test_gaps_in_a_folders_numbers(tmp_path, stems, after_gaps):
    assert list(listed(tmp_path, [f"{stem}.png" for stem in stems.split()]).gaps) == after_gaps
