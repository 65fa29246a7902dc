"""Pictures of flow, in the colours of the Middlebury benchmark (Baker et al., IJCV 2011)."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from pycudaops.core.elements import Array
from pycudaops.core.errors import arguments_of
from pycudaops.extend import ArraySpec, Buffer, Checker, Op, Planner, ceil_div
from pycudaops.flow import grid
from pycudaops.images.flow_fields import UNKNOWN_ABOVE, checked_flow

_DIRECTIONS = 4096  # in half a turn. Neighbours differ by about one level.
_DIMMED = 0.75  # for motion beyond the scale
_BLOCK = 256

# The wheel's corners, each with its number of steps to the next. Hues that the eye tells apart well get more.
_CORNERS = (
    ((255, 0, 0), 15),
    ((255, 255, 0), 6),
    ((0, 255, 0), 4),
    ((0, 255, 255), 11),
    ((0, 0, 255), 13),
    ((255, 0, 255), 6),
)


@cache
def wheel() -> Array:
    """Return the table that cuda/flow/colour.cu describes."""
    colours, steps = zip(*_CORNERS, strict=True)
    u = np.linspace(-1, 1, _DIRECTIONS + 1)
    turns = np.arctan2(1 - np.abs(u), u) / (2 * np.pi)
    places = np.concatenate([turns, 1 - turns]) * (sum(steps) - 1)
    channels = [np.interp(places, np.cumsum([0, *steps]), channel) for channel in np.transpose([*colours, colours[0]])]
    return np.asarray(np.rint(np.stack(channels, axis=-1)), np.uint8)


@dataclass(frozen=True)
class Colour(Op):
    """Takes (..., 2) flow and `wheel()` to (..., 3) RGB. Unknown flow is black."""

    def infer(self, flow: ArraySpec, wheel: ArraySpec) -> ArraySpec:
        flow.require_type(np.float32)
        return ArraySpec((*flow.shape[:-1], 3), np.uint8)

    def reference(self, flow: Array, wheel: Array, *, scale: float) -> Array:
        u, v = grid.channels(flow)
        total = np.abs(u) + np.abs(v)
        is_known = total <= UNKNOWN_ABOVE
        across = np.where(is_known & (total > 0), u / total, 0)
        direction = grid.nearest(across * (_DIRECTIONS // 2)) + _DIRECTIONS // 2 + (v < 0) * (_DIRECTIONS + 1)
        full = wheel.take(direction, axis=0).astype(np.float32)
        strength = grid.length(u, v)[..., None] / np.float32(scale)
        return np.where(is_known[..., None], np.where(strength <= 1, 255 - strength * (255 - full), full * _DIMMED), 0)

    def plan(self, p: Planner, flow: Buffer, wheel: Buffer, picture: Buffer) -> None:
        code = grid.source(p, "colour", {"DIRECTIONS": _DIRECTIONS, "DIMMED": _DIMMED, "UNKNOWN_ABOVE": UNKNOWN_ABOVE})
        pixels = flow.size // 2
        p.launch(
            code,
            "colour_flow",
            grid=ceil_div(pixels, _BLOCK),
            block=_BLOCK,
            flow=flow,
            wheel=wheel,
            picture=picture,
            scale=p.scalar("scale"),
            pixels=pixels,
        )


COLOUR = Colour()


def largest_motion(flow: Array) -> float:
    with np.errstate(over="ignore"):
        lengths = grid.length(flow[..., 0], flow[..., 1])
    return float(lengths.max(where=lengths <= UNKNOWN_ABOVE, initial=0))


def colour_flow(flow: ArrayLike, scale: float | None = None) -> Array:
    """Return uint8 RGB for (H, W, 2) flow. The hue is the direction, still is white, and unknown is black.

    A motion of `scale` pixels has full colour, and a larger one is dimmed. By default it is the largest in `flow`.
    """
    with arguments_of("colour_flow"):
        flow = checked_flow(flow)
        scale = (largest_motion(flow) or 1) if scale is None else Checker("colour_flow").real("scale", scale)
        if not 0 < scale <= UNKNOWN_ABOVE:
            raise ValueError(f"scale is {scale}, but must be above 0 and at most 1e9")
    picture: Array = COLOUR(flow, wheel(), scale=scale)
    return picture
