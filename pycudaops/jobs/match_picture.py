"""Draws a result: the two images with their matches, the flow, and the second image warped onto the first."""

import numpy as np
import scipy
from PIL import Image, ImageDraw, ImageFont

from pycudaops.core.elements import Array
from pycudaops.flow import colour_flow
from pycudaops.images import pictures

_DOTS_ACROSS = 32
_MARGIN, _CAPTION = 6, 24


def _rgb(image: Array) -> Image.Image:
    levels = pictures.prepare("draw", "image", image).levels.round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(levels.squeeze(axis=2) if levels.shape[2] == 1 else levels).convert("RGB")


def _with_dots(a: Image.Image, b: Image.Image, matches: Array, patch: int) -> list[Image.Image]:
    """Mark an even spread of the matches, in colours that follow their place in `a`."""
    if not len(matches):
        return [a, b]
    spacing = patch * max(round(max(a.size) / _DOTS_ACROSS / patch), 1)
    cells, within = np.divmod(matches[:, :2] + 0.5, spacing)
    central = np.argsort(np.linalg.norm(within - spacing / 2 - 1, axis=1), kind="stable")
    shown = matches[central[np.unique(cells[central], axis=0, return_index=True)[1]]]
    colours = colour_flow(shown[None, :, :2] / a.size - 0.5, scale=0.5)[0]  # by their offsets from the centre
    panels, radius = [a.copy(), b.copy()], max(spacing / 5, 1)
    for panel, points in zip(panels, (shown[:, :2], shown[:, 2:4]), strict=True):
        pen = ImageDraw.Draw(panel)
        for (x, y), colour in zip(points.tolist(), colours, strict=True):
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), tuple(colour), "black")
    return panels


def _warp(b: Image.Image, flow: Array) -> Image.Image:
    # A pixel whose flow is unknown is fetched from outside the image, which is black.
    where = np.nan_to_num(np.indices(flow.shape[:2]) + np.moveaxis(flow, 2, 0)[::-1], nan=-1)
    bands = [
        scipy.ndimage.map_coordinates(np.asarray(band), where, order=1, mode="grid-constant") for band in b.split()
    ]
    return Image.fromarray(np.stack(bands, axis=2))


def shade(flow: Array) -> tuple[Image.Image, float]:
    """Return a picture of the flow, and the pixels of motion that get full colour."""
    fastest = max(float(np.percentile(np.nan_to_num(np.linalg.norm(flow, axis=2)), 99)), 1)
    # The wheel dims what is faster than its scale, which would look like a blot, so that gets full colour instead.
    flow = flow / np.maximum(np.linalg.norm(flow, axis=2, keepdims=True) / (0.999 * fastest), 1)
    return Image.fromarray(colour_flow(flow, scale=fastest)), fastest


def draw(a: Array, b: Array, matches: Array, flow: Array, downscale: int) -> Image.Image:
    first, second, (shaded, fastest) = _rgb(a), _rgb(b), shade(flow)
    panels = [*_with_dots(first, second, matches, 4 * downscale), shaded, _warp(second, flow)]
    captions = [
        f"a, with some of {len(matches)} matches",
        "b",
        f"flow: full colour is {fastest:.0f} px",
        "b warped onto a",
    ]

    width, height = (max(sides) + _MARGIN for sides in zip(first.size, second.size, strict=True))
    sheet = Image.new("RGB", (2 * width + _MARGIN, 2 * (height + _CAPTION)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(16)
    for n, (panel, caption) in enumerate(zip(panels, captions, strict=True)):
        left, top = _MARGIN + n % 2 * width, n // 2 * (height + _CAPTION)
        pen.text((left, top + 2), caption, "black", font)
        sheet.paste(panel, (left, top + _CAPTION))
    return sheet
