"""Warp's cases, bad calls and benchmarks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import BadCall, Benchmark, Case, Declaration, random_array
from pycudaops.extend.declarations import Peer
from pycudaops.layers.warp import Warp
from pycudaops.testing.cases.dice import Dice
from pycudaops.testing.cases.images import in_layout
from pycudaops.testing.cases.motion import as_given, flow_field


def warp_case(
    layer: Warp,
    method: str,
    nchw: Shape,
    dtype: str = "float32",
    kind: str = "smooth",
    flow_type: str = "float32",
    without: str = "",
    **options: Any,
) -> Case:
    """`without` names the axes of size 1 that the images lack: "N", "C" or both."""
    sizes, backward = in_layout(layer.layout, nchw), method == "bprop"
    shape = tuple(size for axis, size in zip(layer.layout, sizes, strict=True) if axis not in without)

    def inputs(rng: np.random.Generator) -> list[Array]:
        field = flow_field(rng, nchw, kind)
        if np.dtype(dtype).kind in "biu":  # Sums of quarters are exact, so no rounding decides a tie.
            field = np.round(4 * field) / 4
        flow = as_given(field, layer.layout, flow_type)
        return [*(random_array(rng, shape, dtype) for _ in range(1 + backward)), flow[0] if "N" in without else flow]

    offsets, named = options.pop("offsets", (0, 0)), ("x", "flow") if backward else ()
    return Case(
        layer,
        method,
        f"{dtype}{list(shape)}, {kind} {flow_type}",
        inputs,
        options,
        offsets,
        named=named,
        repeatable=layer.deterministic or not backward,
    )


def cases() -> Iterator[Case]:
    planar, packed, nearest = Warp(), Warp(padding_mode="replicate", layout="NHWC"), Warp(mode="nearest")
    for method in ("fprop", "bprop"):
        for dtype in ("float16", "bfloat16", "float32", "float64"):
            yield warp_case(planar, method, (2, 3, 13, 70), dtype)
        yield warp_case(planar, method, (1, 37, 9, 11), kind="wild", offsets=(1, 1))
        yield warp_case(packed, method, (2, 3, 17, 22), kind="wild")
        yield warp_case(packed, method, (2, 40, 11, 14), "float16")
        yield warp_case(Warp(layout="NHWC"), method, (1, 6, 21, 30))
        yield warp_case(Warp(padding_mode="replicate"), method, (3, 1, 1, 1), kind="wild")
        yield warp_case(planar, method, (2, 0, 3, 4))
        yield warp_case(planar, method, (2, 3, 13, 70), alpha=0.7, beta=-0.3)
        yield warp_case(packed, method, (2, 3, 9, 22), "float32", "wild", flow_type="float16")
        yield warp_case(planar, method, (2, 3, 9, 22), "bfloat16", "wild", flow_type="float64")
        yield warp_case(planar, method, (1, 3, 9, 22), without="N")
        yield warp_case(packed, method, (1, 1, 9, 22), without="NC")
        yield warp_case(nearest, method, (2, 3, 9, 22), kind="wild")
    yield warp_case(packed, "fprop", (1, 3, 17, 40), "uint8", "wild", without="N")
    yield warp_case(packed, "fprop", (2, 32, 5, 9), "uint8")
    yield warp_case(planar, "fprop", (2, 1, 13, 40), "uint16", "wild", without="C")
    yield warp_case(nearest, "fprop", (2, 1, 13, 40), "int64", "wild", without="C")
    yield warp_case(nearest, "fprop", (2, 3, 9, 22), "float16", alpha=0.7, beta=-0.3)
    yield warp_case(Warp(mode="nearest", padding_mode="replicate", layout="NHWC"), "fprop", (1, 4, 9, 22), "bool")
    yield warp_case(Warp(mode="nearest", deterministic=True), "bprop", (2, 3, 9, 22), kind="wild")
    for wanted in ("x", "flow"):
        yield warp_case(packed, "bprop", (2, 3, 9, 22), wanted=(wanted,))
    yield warp_case(Warp(deterministic=True), "bprop", (2, 3, 13, 20), "float16", "wild")
    yield warp_case(
        Warp(padding_mode="replicate", layout="NHWC", deterministic=True), "bprop", (2, 11, 9, 7), kind="wild"
    )


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    padding_mode, layout = dice.choice(("zeros", "replicate")), dice.choice(("NCHW", "NHWC"))
    mode = dice.choice(("bilinear", "bilinear", "nearest"))
    layer = Warp(mode=mode, padding_mode=padding_mode, layout=layout, deterministic=dice.flag())
    shape = dice.shape(4, 40, 30, 90, elements=30_000)
    return warp_case(layer, dice.method(), shape, dice.dtype(), dice.choice(("smooth", "wild")), dice.dtype())


_X, _FLOW = np.ones((1, 3, 4, 5), np.float32), np.ones((1, 2, 4, 5), np.float32)


def _fprop(x: Array, flow: Array) -> Callable[[Any], object]:
    return lambda put: Warp().fprop(put(x), put(flow))


BAD_CALLS = [
    BadCall(ValueError, "padding_mode is 'reflect'", lambda _: Warp(padding_mode="reflect")),
    BadCall(ValueError, "layout is 'CHWN'", lambda _: Warp(layout="CHWN")),
    BadCall(ValueError, "mode is 'bicubic'", lambda _: Warp(mode="bicubic")),
    BadCall(ValueError, r"x has shape \(3, 4, 5\), but must be \(1, 4, 5\)", _fprop(_X[0], _FLOW)),
    BadCall(ValueError, r"flow has shape \(4, 5\), but must be \(C, H, W\)", _fprop(_X[0, 0], _FLOW[0, 0])),
    BadCall(TypeError, 'x has type int32, .* give mode="nearest"', _fprop(_X.astype(np.int32), _FLOW)),
    BadCall(TypeError, "x has type uint8", lambda put: Warp().bprop(put(_X), x=put(_X.astype("u1")), flow=put(_FLOW))),
    BadCall(TypeError, "flow has type int64", _fprop(_X, _FLOW.astype(np.int64))),
    BadCall(
        ValueError, r"flow has shape \(1, 4, 5, 2\), but must be \(1, 2, 4, 5\)", _fprop(_X, _FLOW.reshape(1, 4, 5, 2))
    ),
    BadCall(ValueError, "bprop needs x", lambda put: Warp().bprop(put(_X))),
]


def _grid_sample(layout: str, method: str) -> Peer:
    """PyTorch's kernel, with its grid ready. The grid has the images' type, so only float32 can be compared."""

    def peer(torch: Any, *tensors: Any) -> Callable[[], Any]:
        *images, flow = (tensor.permute([layout.index(axis) for axis in "NCHW"]) for tensor in tensors)
        rows, columns = flow.shape[2:]
        y, x = (torch.arange(side, device=flow.device) for side in (rows, columns))
        points = torch.stack([(flow[:, 0] + x) / (columns - 1), (flow[:, 1] + y[:, None]) / (rows - 1)], dim=-1) * 2 - 1
        back = ["NCHW".index(axis) for axis in layout]
        if method == "fprop":
            return lambda: torch.nn.functional.grid_sample(*images, points, align_corners=True).permute(back)
        return lambda: torch.ops.aten.grid_sampler_2d_backward(*images, points, 0, 0, True, [True, True])[0].permute(
            back
        )

    return peer


def benchmarks() -> Iterator[Benchmark]:
    for count, *chw in ((8, 3, 1080, 1920), (16, 64, 256, 256)):
        for dtype in ("float32", "float16"):
            for layout in ("NCHW", "NHWC"):
                for method in ("fprop", "bprop"):
                    label = f"{count}x{'x'.join(map(str, chw))} {dtype} {layout} {method}"
                    peers = {"eager": _grid_sample(layout, method)} if dtype == "float32" else {}
                    yield Benchmark(label, warp_case(Warp(layout=layout), method, (1, *chw), dtype), count, peers)
        label = f"{count}x{'x'.join(map(str, chw))} float32 NCHW bprop, deterministic"
        yield Benchmark(label, warp_case(Warp(deterministic=True), "bprop", (1, *chw)), count)
    for mode, layout, channels, dtype in (("bilinear", "NHWC", 3, "uint8"), ("nearest", "NCHW", 1, "int32")):
        case = warp_case(Warp(mode=mode, layout=layout), "fprop", (1, channels, 1080, 1920), dtype)
        yield Benchmark(f"8x{channels}x1080x1920 {dtype} {layout} fprop, {mode}", case, 8)


TINY = [warp_case(Warp(), method, (1, 2, 8, 8)) for method in ("fprop", "bprop")]
DECLARATION = Declaration(Warp, cases, bad_calls=BAD_CALLS, random_case=random_case, benchmarks=benchmarks, tiny=TINY)
