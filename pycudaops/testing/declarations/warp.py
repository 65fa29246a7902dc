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
    **options: Any,
) -> Case:
    shape, backward = in_layout(layer.layout, nchw), method == "bprop"

    def inputs(rng: np.random.Generator) -> list[Array]:
        flow = as_given(flow_field(rng, nchw, kind), layer.layout, flow_type)
        return [*(random_array(rng, shape, dtype) for _ in range(1 + backward)), flow]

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
    planar, packed = Warp(), Warp(padding_mode="replicate", layout="NHWC")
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
    for wanted in ("x", "flow"):
        yield warp_case(packed, "bprop", (2, 3, 9, 22), wanted=(wanted,))
    yield warp_case(Warp(deterministic=True), "bprop", (2, 3, 13, 20), "float16", "wild")
    yield warp_case(
        Warp(padding_mode="replicate", layout="NHWC", deterministic=True), "bprop", (2, 11, 9, 7), kind="wild"
    )


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    mode, layout = dice.choice(("zeros", "replicate")), dice.choice(("NCHW", "NHWC"))
    layer = Warp(padding_mode=mode, layout=layout, deterministic=dice.flag())
    shape = dice.shape(4, 40, 30, 90, elements=30_000)
    return warp_case(layer, dice.method(), shape, dice.dtype(), dice.choice(("smooth", "wild")), dice.dtype())


_X, _FLOW = np.ones((1, 3, 4, 5), np.float32), np.ones((1, 2, 4, 5), np.float32)


def _fprop(x: Array, flow: Array) -> Callable[[Any], object]:
    return lambda put: Warp().fprop(put(x), put(flow))


BAD_CALLS = [
    BadCall(ValueError, "padding_mode is 'reflect'", lambda _: Warp(padding_mode="reflect")),
    BadCall(ValueError, "layout is 'CHWN'", lambda _: Warp(layout="CHWN")),
    BadCall(ValueError, "x has shape .* must be 4-D", _fprop(_X[0], _FLOW)),
    BadCall(TypeError, "x has type uint8", _fprop(_X.astype(np.uint8), _FLOW)),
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


TINY = [warp_case(Warp(), method, (1, 2, 8, 8)) for method in ("fprop", "bprop")]
DECLARATION = Declaration(Warp, cases, bad_calls=BAD_CALLS, random_case=random_case, benchmarks=benchmarks, tiny=TINY)
