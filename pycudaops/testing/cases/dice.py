"""Draws the sizes and options of random cases."""

from math import prod
from random import Random
from typing import Any

from pycudaops.core.elements import FLOAT_TYPES, Shape
from pycudaops.layers.image import SIDE_AXES


class Dice(Random):
    def size(self, most: int) -> int:
        """Small sizes are as likely as large ones, and a third are multiples of 8."""
        size = int((most + 1) ** self.random())
        return size // 8 * 8 if size >= 8 and self.random() < 1 / 3 else size

    def shape(self, *most: int, elements: int = 200_000) -> Shape:
        while prod(shape := tuple(map(self.size, most))) > elements:
            pass
        return shape

    def flag(self) -> bool:
        return self.random() < 0.5

    def offset(self) -> int:
        return self.choice((0, 0, 1, 2, 3))

    def blend(self) -> dict[str, Any]:
        return self.choice(({}, {}, {}, {"alpha": 0.5}, {"alpha": 0.7, "beta": -0.3}))

    def dtype(self) -> str:
        return self.choice(list(FLOAT_TYPES))

    def method(self) -> str:
        return self.choice(("fprop", "bprop"))

    def layout(self) -> str:
        return self.choice(list(SIDE_AXES))

    def image_shape(self, layout: str, *most_nchw: int, elements: int = 200_000) -> Shape:
        """Return N, C and the layout's sides. A volume's depth has the limit of the rows."""
        count, channels, rows, columns = most_nchw
        return self.shape(count, channels, *[rows] * (len(layout) - 3), columns, elements=elements)

    def volume(self) -> Shape:
        return self.shape(12, 40, 100, 2600)
