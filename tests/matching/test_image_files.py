"""A file is read right, or refused with its true cause."""

import io
import os
import struct

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from pycudaops.files.images import read_image
from pycudaops.images.pictures import prepare
from pycudaops.testing.cases.scenes import moved_pair
from tests.flow.clips import encode_still

imagecodecs = pytest.importorskip("imagecodecs")

RGB = moved_pair(40, 28, (0, 0))[0]
GREY = RGB[..., 0]


def deep(image, factor=257):
    return image.astype(np.uint16) * factor


def tiff(data, **options):
    return lambda path: tifffile.imwrite(path, data, **options)


def pillow(data, form, mode=None, **options):
    return lambda path: Image.fromarray(data).convert(mode).save(path, form, **options)


def with_thumbnail(**options):
    def save(path):
        with tifffile.TiffWriter(path) as file:
            file.write(RGB[::4, ::4], subfiletype=1, subifds=1, extratags=options.pop("tags", ()))
            file.write(GREY, **options)

    return save


def pages(*images, form="TIFF"):
    first, *others = map(Image.fromarray, images)
    return lambda path: first.save(path, form, save_all=True, append_images=others)


def render(codec, data, pixels, **options):
    return lambda path: path.write_bytes(encode_still(data, codec, pixels, **options))


PALETTE = np.stack([np.arange(256), np.arange(256) ^ 15, np.arange(256) // 2]).astype(np.uint8)
FILES = {
    "planar 16-bit RGB": (RGB, tiff(np.moveaxis(deep(RGB), 2, 0), photometric="rgb", planarconfig="separate")),
    "tiled RGBA": (RGB, tiff(np.dstack([RGB, GREY]), photometric="rgb", tile=(16, 16), compression="zstd")),
    "big-endian compressed int16": (GREY, tiff(GREY.astype(np.int16), byteorder=">", compression="zlib")),
    "int32": (GREY, tiff(deep(GREY).astype(np.int32))),
    "uint32": (GREY, tiff(GREY.astype(np.uint32) * 0x01010101)),
    "packed 12-bit": (GREY, tiff(np.rint(GREY / 255 * 4095).astype(np.uint16), bitspersample=12)),
    "16-bit min-is-white": (GREY, tiff(65535 - deep(GREY), photometric="miniswhite")),
    "float min-is-white": (GREY, tiff(1 - GREY / 255, photometric="miniswhite")),
    "fax": (255 * (GREY > 128), lambda path: Image.fromarray(GREY > 128).save(path, "TIFF", compression="group4")),
    "1-bit min-is-white": (255 * (GREY > 128), tiff(GREY <= 128, photometric="miniswhite")),
    "palette": (PALETTE.T[GREY], tiff(GREY, colormap=deep(PALETTE))),
    "grey and alpha": (GREY, pillow(GREY, "TIFF", "LA")),
    "16-bit CMYK": (RGB, tiff(65535 - deep(np.dstack([RGB, GREY | 255])), photometric="separated")),
    "float RGB": (RGB, tiff((RGB / 255).astype(np.float32), photometric="rgb", compression="lzw", predictor=True)),
    "float64": (GREY, tiff(GREY / 255)),
    "float16": (GREY, tiff(GREY.astype(np.float16))),
    "big-endian BigTIFF": (RGB, tiff(RGB, bigtiff=True, byteorder=">")),
    "pyramid": (GREY, pages(GREY, GREY[::2, ::2], GREY[::4, ::4])),
    "CMYK JPEG 2000": (RGB, pillow(RGB, "JPEG2000", "CMYK")),
    "EXR": (RGB, render("exr", (RGB / 255).astype(np.float32), "gbrpf32le")),
    "DPX": (RGB, render("dpx", deep(RGB), "rgb48le")),
    "thumbnail first": (GREY, with_thumbnail()),
    "TGA": (RGB, pillow(RGB, "TGA", compression="tga_rle")),
    "JPEG 2000": (RGB, pillow(RGB, "JPEG2000")),
    "16-bit JPEG 2000": (RGB, lambda path: path.write_bytes(imagecodecs.jpeg2k_encode(deep(RGB), level=0))),
    "8 bits in a 16-bit colour PNG": (RGB, lambda path: path.write_bytes(imagecodecs.png_encode(deep(RGB, 1)))),
    "8 bits in a 16-bit PPM": (RGB, lambda path: path.write_bytes(b"P6 40 28 65535\n" + RGB.astype(">u2").tobytes())),
    "grey PFM": (GREY, pillow(GREY, "PPM", "F")),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_right(tmp_path, name):
    expected, save = FILES[name]
    save(path := tmp_path / "image")
    np.testing.assert_allclose(prepare("test", "image", read_image(path)).levels, np.atleast_3d(expected), atol=0.04)


@pytest.mark.parametrize(
    "save",
    [
        pillow(RGB, "AVIF", quality=100, subsampling="4:4:4"),
        tiff(RGB, compression="jpeg", compressionargs={"level": 100}, subsampling=(1, 1)),
        pillow(RGB, "TIFF", "YCbCr"),
        pillow(RGB, "TIFF", "LAB"),
    ],
    ids=["AVIF", "JPEG in TIFF", "YCbCr", "Lab"],
)
def test_a_lossy_file_is_read_closely(tmp_path, save):
    save(path := tmp_path / "image")
    assert np.abs(read_image(path) - RGB.astype(float)).mean() < 2


@pytest.mark.parametrize(("precision", "dtype"), [("half", np.float16), ("float", np.float32)])
def test_an_exr_keeps_light_above_one(tmp_path, precision, dtype):
    light = (RGB / 16).astype(dtype).astype(np.float32)
    render("exr", light, "gbrpf32le", format=precision)(path := tmp_path / "image")
    np.testing.assert_array_equal(read_image(path), light)


def test_a_jpeg_with_a_depth_map_is_one_image(tmp_path):
    pages(RGB, RGB[::-1], form="MPO")(path := tmp_path / "image")
    np.testing.assert_array_equal(read_image(path), Image.open(path))


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize(("form", "mode"), [("TIFF", "L"), ("TIFF", "I;16"), ("TIFF", "RGBA"), ("PNG", "RGB")])
def test_every_orientation(tmp_path, form, mode, orientation):
    image = Image.fromarray(GREY).convert(mode)
    image.getexif()[0x0112] = orientation
    image.save(path := tmp_path / "image", form, exif=image.getexif())
    expected = np.atleast_3d(ImageOps.exif_transpose(image))[..., 0]
    np.testing.assert_array_equal(np.atleast_3d(read_image(path))[..., 0], expected)
    np.testing.assert_array_equal(np.atleast_3d(read_image(path, upright=False))[..., 0], GREY)


def test_a_turned_tiff_by_hand(tmp_path):
    tifffile.imwrite(path := tmp_path / "image", np.uint8([[0, 1, 2], [3, 4, 5]]), extratags=[(274, "H", 1, 6)])
    assert read_image(path).tolist() == [[3, 0], [4, 1], [5, 2]]


@pytest.mark.parametrize("form", ["TIFF", "PNG", "JPEG"])
def test_an_image_may_come_through_a_pipe(tmp_path, form):
    Image.fromarray(RGB).save(path := tmp_path / "image", form)
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write(path.read_bytes())
        np.testing.assert_array_equal(read_image(tmp_path / f"/dev/fd/{reader}"), read_image(path))


def huge_tiff(path):
    tifffile.imwrite(buffer := io.BytesIO(), GREY, metadata=None)
    content = buffer.getvalue()
    for tag, side in ((256, 40), (257, 28)):
        content = content.replace(struct.pack("<HHII", tag, 4, 1, side), struct.pack("<HHII", tag, 4, 1, 60000))
    path.write_bytes(content)


def content(data):
    return lambda path: path.write_bytes(data)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (with_thumbnail(tags=[(50706, "B", 4, b"\1\4\0\0")]), "is a camera's raw file"),
        (with_thumbnail(photometric="cfa"), "is a camera's raw file"),
        (content(b"II*\0\x10\0\0\0CR\2\0" + bytes(99)), "is a camera's raw file"),
        (content(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(99)), "is a HEIC image"),
        (content(b"PF\n2 2\n-1.0\n" + bytes(48)), "is a colour PFM"),
        (content(imagecodecs.jpeg8_encode(deep(GREY, 16), bitspersample=12)), "is a 12-bit JPEG"),
        (content(imagecodecs.jpegxl_encode(RGB)), "is a JPEG XL image"),
        (tiff(GREY.astype(np.complex64)), "is a TIFF of complex numbers"),
        (tiff(np.stack([GREY] * 5)), "is a TIFF of 5 pages"),
        (tiff(np.stack([GREY] * 5), imagej=True, truncate=True), "is a TIFF of 5 pages"),
        (tiff(np.stack([GREY] * 5), volumetric=True, tile=(16, 16)), "is a TIFF of 5 pages"),
        (pages(GREY, GREY[:10]), "is a TIFF of 2 pages"),
        *[(pages(RGB, RGB[::-1], form=form), "is an animation of 2 frames") for form in ("GIF", "PNG", "WEBP", "AVIF")],
        (huge_tiff, "has more than 100 megapixels"),
    ],
)
def test_a_file_is_refused_with_its_cause(tmp_path, save, message):
    save(path := tmp_path / "image")
    with pytest.raises(ValueError, match=f"image {message}"):
        read_image(path)


@pytest.mark.parametrize("name", FILES)
def test_a_file_cut_short_is_never_read_in_part(tmp_path, name):
    FILES[name][1](path := tmp_path / "image")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 6])
    with pytest.raises(ValueError, match="cut short"):
        read_image(path)
