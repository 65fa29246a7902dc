"""`gaussian_blur` with torchvision's signature."""

from math import prod
from typing import Any

from torch import Tensor

from pycudaops.extend import Checker
from pycudaops.interop.torch.image_operator import Sides, as_convolution_would, image_operator, is_channels_last
from pycudaops.layers.gaussian_pool import gaussian_taps
from pycudaops.layers.pooling import Pool
from pycudaops.layers.pooling.reference import AxisFilter

_check = Checker("gaussian_blur")


def _blur(small: Sides, big: Sides, layout: str, width: int, height: int, sigma_x: float, sigma_y: float) -> Pool:
    def axis(window: int, sigma: float) -> AxisFilter:
        return AxisFilter(gaussian_taps(window, sigma, 0.0, "l1"), 1, window // 2, window // 2, "reflect")

    across = axis(width, sigma_x)
    return Pool(across if (height, sigma_y) == (width, sigma_x) else axis(height, sigma_y), across, layout)


_gaussian_blur = image_operator("gaussian_blur", "int width, int height, float sigma_x, float sigma_y", _blur)


def _windows(kernel_size: Any) -> tuple[int, int]:
    if not isinstance(kernel_size, (int, list, tuple)):
        raise TypeError(_check.complaint("kernel_size", kernel_size, "an integer or a pair of them"))
    sizes = (kernel_size, kernel_size) if isinstance(kernel_size, int) else kernel_size
    if len(sizes) != 2 or any(size < 0 or size % 2 != 1 for size in sizes):
        raise ValueError(_check.complaint("kernel_size", kernel_size, "one or two positive odd numbers"))
    return int(sizes[0]), int(sizes[1])


def _sigmas(sigma: Any) -> tuple[float, float]:
    if not isinstance(sigma, (int, float, list, tuple)):
        raise TypeError(_check.complaint("sigma", sigma, "a number or a pair of them"))
    sigmas = sigma if isinstance(sigma, (list, tuple)) else [sigma]
    if len(sigmas) not in (1, 2) or not all(each > 0 for each in sigmas):
        raise ValueError(_check.complaint("sigma", sigma, "one or two positive numbers"))
    return float(sigmas[0]), float(sigmas[-1])


def gaussian_blur(img: Tensor, kernel_size: Any, sigma: Any = None) -> Tensor:
    """`torchvision.transforms.functional.gaussian_blur`, for floating images of (..., C, H, W). Pairs are `(x, y)`."""
    width, height = _windows(kernel_size)
    sigmas = _sigmas((0.15 * width + 0.35, 0.15 * height + 0.35) if sigma is None else sigma)
    if not isinstance(img, Tensor) or img.ndim < 2 or not img.is_floating_point():
        what = f"{img.dtype} with shape {tuple(img.shape)}" if isinstance(img, Tensor) else f"a {type(img).__name__}"
        raise TypeError(f"gaussian_blur: img is {what}, but must be a floating tensor of (..., C, H, W)")
    rows, columns = img.shape[-2:]
    if height // 2 >= rows or width // 2 >= columns:  # PyTorch's reflection raises this type.
        rule = f"less than twice the image's width and height, {columns, rows}"
        raise RuntimeError(_check.complaint("kernel_size", kernel_size, rule))
    x = img if img.ndim == 4 else img.reshape(prod(img.shape[:-3]), prod(img.shape[-3:-2]), rows, columns)
    x = as_convolution_would(x)
    y: Tensor = _gaussian_blur(x, rows, columns, is_channels_last(x), False, width, height, *sigmas)
    return y if img.ndim == 4 else y.view(img.shape)
