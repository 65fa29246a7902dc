"""Takes crops of scikit-image's photographs through three layers and back. On its stereo pair it builds a cost volume,
matches, and finds the flow. It saves pictures, of which the flow's goes beside PICTURE, as flow.png.

usage: demo.py [PICTURE [MATCHES_PICTURE [DOWNSCALE]]]
"""

import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view

from pycudaops import Correlation, Error, GaussianPool, NearestUpsample, Resize
from pycudaops.core.elements import Array
from pycudaops.extend import Stopwatch
from pycudaops.flow import Flow
from pycudaops.images import accuracy
from pycudaops.jobs.match_picture import shade
from pycudaops.jobs.matches import Matched, Output, save
from pycudaops.matching import Matcher, densify
from pycudaops.runtime.gpu import Gpu
from pycudaops.testing.cases import scenes
from pycudaops.testing.checks.attempts import locate
from pycudaops.testing.checks.compare import compare
from pycudaops.testing.timing import chart

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")
SIDE = 288
PATCH, FARTHEST = 7, 64  # pixels: the side of a feature's patch, and the longest shift

pool, upsample = GaussianPool(9, 4, 4, sigma=2.2, padding_mode="reflect"), NearestUpsample(2)
resize = Resize(scale=2, mode="linear")
STEPS: dict[str, Callable[..., Any]] = {
    "GaussianPool.fprop": pool.fprop,
    "NearestUpsample.fprop": upsample.fprop,
    "Resize.fprop": resize.fprop,
    "Resize.bprop": resize.bprop,
    "NearestUpsample.bprop": upsample.bprop,
    "GaussianPool.bprop": pool.bprop,
}


def load_batch(count: int) -> Array:
    """Return random crops of the photographs in turn, as NCHW from 0 to 1."""
    rng, crops = np.random.default_rng(0), []
    photographs = [getattr(skimage.data, name)().transpose(2, 0, 1) for name in PHOTOGRAPHS]
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        spare = np.subtract(photograph.shape[1:], SIDE)
        top, left = spare // (8, 2) if index < len(photographs) else rng.integers(spare)
        crops.append(photograph[:, top : top + SIDE, left : left + SIDE])
    return np.ascontiguousarray(crops, np.float32) / 255


def run_on_gpu(batch: Array) -> list[Array]:
    gpu, stopwatch = Gpu.default(), Stopwatch()
    copy_rate, stages, array = stopwatch.copy_rate(), [batch], gpu.upload(batch)
    for name, step in STEPS.items():
        result = step(array)
        stages.append(gpu.download(result))
        compare(stages[-1], step(stages[-2]))
        ms = stopwatch.milliseconds(partial(step, array, out=result))
        share = (array.nbytes + result.nbytes) / copy_rate / ms
        print(f"{name:<22} {result.shape!s:<20} {ms:6.3f} ms  {share:4.0%} of the floor  matches NumPy")
        array = result
    return stages


def run_on_numpy(batch: Array) -> list[Array]:
    stages = [batch]
    for name, step in STEPS.items():
        ms = 1000 * min(timeit.repeat(partial(step, stages[-1]), number=1, repeat=3))
        stages.append(step(stages[-1]))
        print(f"{name:<22} {stages[-1].shape!s:<20} {ms:6.1f} ms")
    return stages


def draw(stages: list[Array]) -> Figure:
    figure = Figure(figsize=(15, 9), layout="constrained")
    grid = figure.subplots(len(PHOTOGRAPHS), len(stages))
    for panels, title, stage in zip(grid.T, ["input", *STEPS], stages, strict=True):
        panels[0].set_title(f"{title}\n{stage.shape[2]} x {stage.shape[3]}", fontsize=10)
        for panel, image in zip(panels, stage, strict=False):
            brightness = stages[0].mean() / stage.mean()  # Gradients add up blocks, so their scale differs.
            panel.imshow((image.transpose(1, 2, 0) * brightness).clip(0, 1))
            panel.set_axis_off()
    return figure


def correlate_motorcycle(device: str) -> None:
    """A pixel's feature is the patch around it, with a mean of 0 and a length of 1, so products are correlations."""
    *pair, truth = scenes.motorcycle()
    greys = [np.pad(image.mean(axis=-1, dtype=np.float32), PATCH // 2, "edge") for image in pair]
    patches = sliding_window_view(np.stack(greys), (PATCH, PATCH), axis=(1, 2)).reshape(2, 1, *truth.shape[:2], -1)
    patches = patches - patches.mean(axis=-1, keepdims=True)
    a, b = patches / (np.linalg.norm(patches, axis=-1, keepdims=True) + 1e-3)
    layer = Correlation((0, FARTHEST), mean=False, layout="NHWC")
    if device == "gpu":
        maps = [Gpu.default().upload(each) for each in (a, b)]
        ms = Stopwatch().milliseconds(partial(layer.fprop, *maps, out=(result := layer.fprop(*maps))))
        volume = Gpu.default().download(result)
    else:
        start, volume = time.perf_counter(), layer.fprop(a, b)
        ms = 1000 * (time.perf_counter() - start)
    errors = np.abs(volume[0].argmax(axis=-1) - FARTHEST - truth[..., 0])
    right = np.mean(errors[np.isfinite(errors)] < 1)
    print(f"Correlated the motorcycle pair at {volume.shape[-1]} shifts in {ms:,.2f} ms: {right:.1%} peak within 1 px.")


def match_motorcycle(device: str, downscale: int, path: Path) -> None:
    a, b, truth = scenes.motorcycle()
    matcher = Matcher(downscale=downscale, device=device)
    if device == "gpu":
        matcher.match(a, b)  # The first call compiles.
    start = time.perf_counter()
    matches = matcher.match(a, b)
    ms = 1000 * (time.perf_counter() - start)
    within_3, within_10 = accuracy.flow_accuracy(densify(matches, a, downscale), truth)
    precision = accuracy.precision(matches, truth)
    print(f"Matched the motorcycle pair in {ms:,.1f} ms: {len(matches)} matches, {precision:.1%} within 10 px.")
    print(f"Its dense flow is within 3 px at {within_3:.1%} of the pixels, and within 10 px at {within_10:.1%}.")
    save([Output.by_suffix(path)], Matched(a, b, matches, downscale))


def flow_of_motorcycle(device: str, path: Path) -> None:
    (a, b, truth), flow = scenes.motorcycle(), Flow(device=device)
    if device == "gpu":
        flow.estimate(a, b)  # The first call compiles.
    start = time.perf_counter()
    motion = flow.estimate(a, b)
    ms, errors = 1000 * (time.perf_counter() - start), accuracy.endpoint_errors(motion.forward, truth)
    result = f"a mean error of {errors.mean():.2f} px, and {np.mean(errors < 1):.1%} within 1 px"
    print(f"Found its flow both ways in {ms:,.1f} ms, from and to host arrays: {result}.")

    figure, (shaded, fastest) = Figure(figsize=(13, 3.3), layout="constrained"), shade(motion.forward)
    panels = {"a": a, f"flow: full colour is {fastest:.0f} px": shaded, "valid": motion.forward_valid}
    for panel, (title, image) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        panel.imshow(image, cmap="gray")
        panel.set_title(title)
        panel.set_axis_off()
    chart.save(figure, path)


def main(picture: str = "demo.png", matches_picture: str = "matches.png", downscale: str = "2") -> None:
    try:
        print(f"Running on {locate(emulate=False)}.")
        run, count, device = run_on_gpu, 256, "gpu"
    except Error as error:
        print(f"No GPU: {error}.\nRunning on NumPy instead.")
        run, count, device = run_on_numpy, 16, "cpu"
    chart.save(draw(run(load_batch(count))), Path(picture))
    correlate_motorcycle(device)
    match_motorcycle(device, int(downscale), Path(matches_picture))
    flow_of_motorcycle(device, flow_picture := Path(picture).with_name("flow.png"))
    print(f"Saved {picture}, {matches_picture} and {flow_picture}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
