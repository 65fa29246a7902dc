"""`gaussian_blur` with torchvision's signature."""

import importlib
import importlib.util
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pycudaops.extend import Checker
from pycudaops.interop.torch.binding import Binding, is_channels_last
from pycudaops.interop.torch.settings import ImageSettings, Sides
from pycudaops.interop.torch.stand_in import (
    FLOAT_TYPES,
    also_named,
    as_convolution_would,
    is_ours,
    is_recorded_for_any_size,
)
from pycudaops.layers.blur import Blur, blur_filter
from pycudaops.layers.pooling import Pool

_NAME = "gaussian_blur"
_check = Checker(_NAME)
_REMEDY = "Other images need torchvision"


def _blur_op(small: Sides, big: Sides, layout: str, height: int, width: int) -> Blur:
    return Blur(height, width, layout)


def _stored_op(small: Sides, big: Sides, layout: str, width: int, height: int, sigma_x: float, sigma_y: float) -> Pool:
    return Pool((blur_filter(height, sigma_y), blur_filter(width, sigma_x)), layout)


_blur = Binding("blur", _NAME, Blur, ImageSettings(_NAME, "int height, int width", _blur_op)).forward
# Exported programs of format version 2 call this operator, whose sigmas are settings.
Binding(_NAME, _NAME, Pool, ImageSettings(_NAME, "int width, int height, float sigma_x, float sigma_y", _stored_op))


def _windows(kernel_size: Any) -> tuple[int, int]:
    if not isinstance(kernel_size, (int, list, tuple)):
        raise TypeError(_check.complaint("kernel_size", kernel_size, "an integer or a pair of them"))
    sizes = (kernel_size, kernel_size) if isinstance(kernel_size, int) else kernel_size
    if len(sizes) != 2 or any(size < 0 or size % 2 != 1 for size in sizes):
        raise ValueError(_check.complaint("kernel_size", kernel_size, "one or two positive odd numbers"))
    return int(sizes[0]), int(sizes[1])


def _sigmas(sigma: Any) -> tuple[Any, Any]:
    if not isinstance(sigma, (int, float, list, tuple)):
        raise TypeError(_check.complaint("sigma", sigma, "a number or a pair of them"))
    sigmas = sigma if isinstance(sigma, (list, tuple)) else [sigma]
    if len(sigmas) not in (1, 2) or not all(each > 0 for each in sigmas):
        raise ValueError(_check.complaint("sigma", sigma, "one or two positive numbers"))
    return sigmas[0], sigmas[-1]


def _by_convolution(img: Tensor, windows: tuple[int, int], sigmas: tuple[Any, Any]) -> Tensor:
    """The blur in PyTorch's own operators, which hold no size of the image and give sigma a gradient."""
    (width, height), x = windows, img.reshape(-1, 1, img.shape[-2], img.shape[-1])
    x = functional.pad(x, (width // 2, width // 2, height // 2, height // 2), "reflect")
    for window, sigma, shape in zip(windows, sigmas, ((1, 1, 1, width), (1, 1, height, 1)), strict=True):
        distances = torch.arange(-(window // 2), window // 2 + 1, device=img.device).to(
            torch.promote_types(img.dtype, torch.float32)
        )
        x = functional.conv2d(x, torch.softmax(-0.5 * (distances / sigma) ** 2, 0).to(img.dtype).view(shape))
    return x.reshape(img.shape)


def _of_another_kind(img: Any, windows: tuple[int, int], sigmas: tuple[Any, Any]) -> Any:
    if importlib.util.find_spec("torchvision"):
        return importlib.import_module("torchvision.transforms.v2.functional").gaussian_blur(img, windows, sigmas)
    if isinstance(img, Tensor) and img.is_floating_point() and img.ndim >= 2:
        return _by_convolution(img, windows, sigmas)
    what = f"{img.dtype} with shape {tuple(img.shape)}" if isinstance(img, Tensor) else f"a {type(img).__name__}"
    raise TypeError(f"gaussian_blur: img is {what}, but must be a floating tensor of (..., C, H, W). {_REMEDY}")


@also_named(inpt="img")
def gaussian_blur(img: Any, kernel_size: Any, sigma: Any = None) -> Any:
    """torchvision's `gaussian_blur`, for floating images of (..., C, H, W). Pairs are `(x, y)`.

    Any other image, such as one of bytes, a PIL image or a `tv_tensors.Image`, goes to torchvision itself.
    """
    width, height = windows = _windows(kernel_size)
    sigmas = _sigmas((0.15 * width + 0.35, 0.15 * height + 0.35) if sigma is None else sigma)
    if not is_ours(img, FLOAT_TYPES) or img.ndim < 2:
        return _of_another_kind(img, windows, sigmas)
    if isinstance(sigmas[0], Tensor) or isinstance(sigmas[1], Tensor) or is_recorded_for_any_size(img):
        return _by_convolution(img, windows, sigmas)
    rows, columns = img.shape[-2:]
    if height // 2 >= rows or width // 2 >= columns:  # PyTorch's reflection raises this type.
        rule = f"less than twice the image's width and height, {columns, rows}"
        raise RuntimeError(_check.complaint("kernel_size", kernel_size, rule))
    x = img if img.ndim == 4 else img.reshape(prod(img.shape[:-3]), prod(img.shape[-3:-2]), rows, columns)
    x = as_convolution_would(x)
    y: Tensor = _blur(x, float(sigmas[1]), float(sigmas[0]), rows, columns, is_channels_last(x), False, height, width)
    return y if img.ndim == 4 else y.view(img.shape)
