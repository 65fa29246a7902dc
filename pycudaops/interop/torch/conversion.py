"""`convert`: has other libraries' modules run our kernels, where those give the same results sooner.

A converted module is the same object, whose class is now a subclass of its own. Only the methods that compute
differ, and any call that we would not speed up, or might not reproduce, still goes to the original's. So its
attributes, hooks and checkpoints are as they were, and TorchScript compiles it to the original.

The sizes below which a call is left alone were fitted on an H100: there, its time is the host's.
"""

from contextlib import suppress
from functools import cache
from math import prod
from operator import mod
from types import FunctionType
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from pycudaops.interop.torch import stand_in
from pycudaops.interop.torch.blur_pool import BlurPool
from pycudaops.interop.torch.correlating import CorrBlock, sample_as
from pycudaops.interop.torch.interpolation import interpolate, sides_and_factors
from pycudaops.interop.torch.stand_in import (
    FLOAT_TYPES,
    as_convolution_would,
    is_autocast_on,
    is_ours,
    is_recorded_for_any_size,
)
from pycudaops.layers.resize import NEAREST_MODES

_Model = TypeVar("_Model", bound=nn.Module)

_LEAST_UPSAMPLED = 2**24  # elements of the result, in a nearest mode
_LEAST_INTERPOLATED = 2**23  # and in any other
# Our backward pass runs Python, which slows a training step unless the card is its limit.
_LEAST_INTERPOLATED_WITH_GRADIENT = 2**26
_LEAST_BLURRED = 2**21  # elements of the input
# The compiler fuses the padding, and calls an operator of ours more slowly than its own.
_LEAST_BLURRED_COMPILED = 2**24
_WIDEST_LOOKUP = 10  # radius. Every card's shared memory holds it, in every type.

_PADDING_LAYERS = {nn.ReflectionPad2d: "reflect", nn.ReplicationPad2d: "replicate", nn.ZeroPad2d: "constant"}


def _may_gain(x: Any, ranks: tuple[int, ...] = (4,)) -> bool:
    return stand_in.is_on_a_card(x) and x.ndim in ranks and not is_recorded_for_any_size(x)


class _Converted(nn.Module):
    """A subclass for each original spells out `forward`, since callers and TorchScript go by its argument's name."""

    _original: type[nn.Module]
    _original_forward: Any
    _replaces: ClassVar[tuple[str, ...]] = ("forward",)  # The original's method NAME is kept as `_original_NAME`.

    def __reduce_ex__(self, protocol: Any) -> Any:
        """No module has the converted class, so a pickle names the original one."""
        return restore_converted, (self._original,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_replacement", None)  # It is made again from the rest.
        return state


class _Upsampling(_Converted):
    """PyTorch's compiler fuses its own operator with the next one, so there that is used."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript leaves out only a branch of this form)
            if self._gains(input):
                return self._resize(input)
        return self._original_forward(input)  # type: ignore[no-any-return]

    def _resize(self: Any, x: Tensor) -> Tensor:
        return interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor)

    def _gains(self: Any, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or not _may_gain(x, ranks=(3, 4, 5)):
            return False
        sides, factors = sides_and_factors(x.shape, self.size, self.scale_factor)
        if sides is None or not x.numel():
            return False
        is_nearest, has_gradient = self.mode in NEAREST_MODES, x.requires_grad and torch.is_grad_enabled()
        # PyTorch's gradients of the other modes do not repeat, so it then takes a slow route, or raises an error.
        if has_gradient and not is_nearest and torch.are_deterministic_algorithms_enabled():
            return True
        least = _LEAST_INTERPOLATED_WITH_GRADIENT if has_gradient else _LEAST_INTERPOLATED
        if x.shape[0] * x.shape[1] * prod(sides) < (_LEAST_UPSAMPLED if is_nearest else least):
            return False
        # At a factor that is not whole, PyTorch's nearest gradient may not be the true one. A model's must not change.
        is_whole = not any(map(mod, sides, x.shape[2:])) and not any(factor % 1 for factor in factors)
        return is_whole or not (is_nearest and has_gradient)


class _Replacement:
    """Our `BlurPool` for a module's present attributes. It is None if they describe something else."""

    def __init__(self, attributes: tuple[Any, ...]) -> None:
        self.attributes, self.blur_pool = attributes, None
        self.has_own_filter, self._filt, self._version = True, Tensor(), -1
        channels, size, stride, pad_mode, pads = attributes
        # With one tap, antialiased-cnns slices and does not convolve, which autocast treats differently.
        if size != 1 and len(pads) == 4:
            with suppress(TypeError, ValueError):
                self.blur_pool = BlurPool(channels, size, stride, pad_mode, padding=(pads[2:], pads[:2]))

    def look_at(self, filt: Tensor) -> bool:
        """Return whether `filt` holds the binomial filter.

        Reading it waits for the device. So that is done only when it has been replaced or written to, as it is by
        `to_empty`, by an initialisation or by a checkpoint.
        """
        assert self.blur_pool is not None
        version = 0 if filt.is_inference() else filt._version
        if filt is not self._filt or version != self._version:
            is_capturing = filt.is_cuda and torch.cuda.is_current_stream_capturing()
            if is_capturing or torch._C._are_functorch_transforms_active():
                return False
            self.has_own_filter = self.blur_pool.is_own_filter(filt, rounded_to=filt.dtype)
            self._filt, self._version = filt, version
        return self.has_own_filter


class _Blurring(_Converted):
    _replacement: _Replacement | None = None
    __jit_ignored_attributes__ = ("_replacement",)

    def _attributes(self) -> tuple[Any, ...]:
        """Return the channels, the filter's size, the stride, the padding's mode, and the pads in `pad`'s order."""
        raise NotImplementedError

    def _ours(self: Any) -> BlurPool | None:
        """Return what stands in for the module as it now is, since its attributes and its filter may be changed."""
        replacement, filt = self._replacement, self.filt
        is_stale = replacement is None or replacement.attributes != self._attributes()
        if torch.compiler.is_compiling():  # A compiled call cannot look, so it trusts the last eager one, and asserts.
            return (
                replacement.blur_pool
                if not is_stale and replacement.has_own_filter and not filt.requires_grad
                else None
            )
        if is_stale:
            replacement = self._replacement = _Replacement(self._attributes())
        is_same = replacement.blur_pool is not None and not filt.requires_grad and replacement.look_at(filt)
        return replacement.blur_pool if is_same else None

    def _blur(self: Any, x: Tensor) -> Any:
        is_compiling = torch.compiler.is_compiling()
        is_large = _may_gain(x) and x.numel() >= (_LEAST_BLURRED_COMPILED if is_compiling else _LEAST_BLURRED)
        fits = is_large and is_ours(x, FLOAT_TYPES) and self.channels in (None, x.shape[1])
        if not fits or (ours := self._ours()) is None:
            return self._original_forward(x)
        if is_compiling:
            is_own = ours.holds_own_taps(self.filt, rounded_to=self.filt.dtype)
            torch._assert_async(is_own, "pycudaops: filt has changed. Call the converted model once without compiling")
        return ours.forward(as_convolution_would(x))

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._ours()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._ours()


class _TimmBlurring(_Blurring):
    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self._blur(x)  # type: ignore[no-any-return]
        return self._original_forward(x)  # type: ignore[no-any-return]

    def _attributes(self: Any) -> tuple[Any, ...]:
        return self.channels, self.filt_size, self.stride, getattr(self, "pad_mode", "reflect"), tuple(self.padding)


class _AntialiasedBlurring(_Blurring):
    def forward(self, inp: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self._blur(inp)  # type: ignore[no-any-return]
        return self._original_forward(inp)  # type: ignore[no-any-return]

    def _attributes(self: Any) -> tuple[Any, ...]:
        pads = tuple(getattr(self.pad, "padding", ()))
        return self.channels, self.filt_size, self.stride, _PADDING_LAYERS.get(type(self.pad)), pads


class _Sampling(_Converted):
    """The original is an extension that may have been built for another card, so every call is ours."""

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return sample_as(self, input1, input2)


class _LookingUp(_Converted):
    _replaces = ("build_pyramid", "index_pyramid")
    _original_build_pyramid: Any
    _original_index_pyramid: Any
    _replacement: CorrBlock | None = None
    __jit_ignored_attributes__ = ("_replacement",)

    def build_pyramid(self, fmap1: Tensor, fmap2: Tensor) -> None:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if self._prepare(fmap1, fmap2):
                return
        self._original_build_pyramid(fmap1, fmap2)

    def index_pyramid(self, centroids_coords: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if self._replacement is not None:
                return self._look_up(centroids_coords)
        return self._original_index_pyramid(centroids_coords)  # type: ignore[no-any-return]

    def _prepare(self: Any, fmap1: Tensor, fmap2: Tensor) -> bool:
        """The original refuses maps that differ, or whose last level would have a side of 1."""
        self._replacement = None
        fits = _may_gain(fmap1) and is_ours(fmap1, FLOAT_TYPES) and is_ours(fmap2, FLOAT_TYPES)
        if not fits or fmap1.shape != fmap2.shape or min(fmap1.shape[2:]) < 2**self.num_levels:
            return False
        if self.radius > _WIDEST_LOOKUP:
            return False
        self._replacement = CorrBlock(fmap1, fmap2, self.num_levels, self.radius)
        self.corr_pyramid: list[Tensor] = []
        return True

    def _look_up(self: Any, coords: Tensor) -> Tensor:
        """The original's result is `grid_sample`'s: float32 under autocast, and otherwise of the coordinates' type."""
        result: Tensor = self._replacement(coords)
        return result if is_autocast_on(coords) else result.to(coords.dtype)


# By the library and the name of the original's class. A subclass of it may compute something else.
_CONVERSIONS: dict[tuple[str, str], type[_Converted]] = {
    ("torch", "Upsample"): _Upsampling,
    ("torch", "UpsamplingNearest2d"): _Upsampling,
    ("torch", "UpsamplingBilinear2d"): _Upsampling,
    ("timm", "BlurPool2d"): _TimmBlurring,
    ("antialiased_cnns", "BlurPool"): _AntialiasedBlurring,
    ("torchvision", "CorrBlock"): _LookingUp,
    ("spatial_correlation_sampler", "SpatialCorrelationSampler"): _Sampling,
}


def _origin(kind: type) -> tuple[str, str]:
    return kind.__module__.partition(".")[0], kind.__name__


@cache
def _converted_class(original: Any) -> Any:
    # TorchScript compiles a method under its function's name, so the original's is copied under another.
    conversion, members = _CONVERSIONS[_origin(original)], {"_original": original, "__module__": __name__}
    for method in conversion._replaces:
        theirs, name = getattr(original, method), f"_original_{method}"
        members[name] = FunctionType(theirs.__code__, theirs.__globals__, name, theirs.__defaults__, theirs.__closure__)
    return type(f"Converted{original.__name__}", (conversion, original), members)


def restore_converted(original: Any) -> Any:
    """Pickles of converted modules name this function."""
    return object.__new__(_converted_class(original))


def convert(model: _Model) -> _Model:
    """Have some of the modules of `model` run our kernels, and return it.

    Those are `nn.Upsample`, timm's and antialiased-cnns' blur pools, torchvision's `CorrBlock`, and
    `SpatialCorrelationSampler`. Outputs, gradients, attributes and checkpoints stay the same.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert: model is a {type(model).__name__}, but must be a torch.nn.Module")
    for module in model.modules():
        original: Any = type(module)
        conversion = _CONVERSIONS.get(_origin(original))
        if conversion is None or not vars(module).keys().isdisjoint(conversion._replaces):
            continue
        module.__class__ = _converted_class(original)
        if isinstance(module, _Blurring) and module._ours() is None:
            module.__class__ = original
            del module._replacement
    return model


# Pickles of format version 2 name the next two classes, and have the attributes that they take.

ConvertedUpsample = _converted_class(nn.Upsample)


class ConvertedBlurPool(_TimmBlurring):
    """It has lost its original, so it does that one's work too. Its `padding` is ((top, bottom), (left, right))."""

    __reduce_ex__ = object.__reduce_ex__  # type: ignore[assignment]

    def _attributes(self: Any) -> tuple[Any, ...]:
        return self.channels, self.filt_size, self.stride, self.pad_mode, (*self.padding[1], *self.padding[0])

    def _original_forward(self: Any, x: Tensor) -> Tensor:
        padded, channels = functional.pad(x, self.padding[1] + self.padding[0], self.pad_mode), x.shape[1]
        return functional.conv2d(padded, self.filt.expand(channels, -1, -1, -1), stride=self.stride, groups=channels)
