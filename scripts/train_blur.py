"""Trains a small anti-aliased ResNet on the GPU with timm's blur layer and with ours, and times both layers alone.

    python scripts/train_blur.py

It needs timm, and exits 1 if the losses disagree.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
from timm.layers import BlurPool2d

from pycudaops.interop.torch import BlurPool

LAYERS = {"timm": BlurPool2d, "ours": BlurPool}
FORMATS = {"NCHW": torch.contiguous_format, "channels_last": torch.channels_last}
STEPS, BATCH, SIDE, CLASSES = 20, 128, 224, 10
SHARING = 8
TOLERANCE = 0.02  # of the first loss. Each step rounds to bfloat16, and the two layers sum in different orders.


def milliseconds(work: Callable[[], object], repeats: int) -> float:
    """Return the least of three means by the wall clock, so the host's time counts where it is the longer."""
    means = []
    for _ in range(4):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
        means.append((time.perf_counter() - start) / repeats * 1e3)
    return min(means[1:])


def train(layer: type, layout: torch.memory_format, compiled: bool) -> tuple[list[float], float]:
    """Return the losses while the model learns one random batch, and then the time of a step."""
    torch.manual_seed(0)
    model: Any = timm.create_model("resnet10t", aa_layer=layer, num_classes=CLASSES).to("cuda", memory_format=layout)
    images = torch.randn(BATCH, 3, SIDE, SIDE, device="cuda").contiguous(memory_format=layout)
    labels = torch.randint(CLASSES, (BATCH,), device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    torch.compiler.reset()
    forward = torch.compile(model, fullgraph=True) if compiled else model

    def step() -> Any:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss: Any = torch.nn.functional.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    return [step().item() for _ in range(STEPS)], milliseconds(step, 10)


def both_passes(module: Any, inputs: list[torch.Tensor], dy: torch.Tensor) -> None:
    """Several layers share one call of the autograd engine, as they do in a model."""
    with torch.autocast("cuda", torch.bfloat16):
        outputs = [module(x) for x in inputs]
    torch.autograd.grad(outputs, inputs, [dy] * len(inputs))


def time_layers() -> None:
    for shape in ((128, 64, 112, 112), (128, 128, 56, 56), (128, 256, 28, 28), (128, 512, 14, 14), (8, 128, 28, 28)):
        for name, layout in FORMATS.items():
            x = torch.randn(shape, device="cuda", dtype=torch.bfloat16).contiguous(memory_format=layout)
            inputs, dy = [x.clone().requires_grad_() for _ in range(SHARING)], torch.randn_like(BlurPool()(x))
            modules = (layer(shape[1]).to("cuda", memory_format=layout) for layer in LAYERS.values())
            theirs, ours = (milliseconds(partial(both_passes, module, inputs, dy), 10) / SHARING for module in modules)
            print(f"{shape} {name}: timm {theirs:.3f} ms, ours {ours:.3f} ms, ratio {ours / theirs:.2f}")


def main() -> None:
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, timm {timm.__version__}")
    time_layers()
    agree = True
    for name, compiled in (("NCHW", False), ("channels_last", False), ("channels_last", True)):
        (theirs, their_ms), (ours, our_ms) = (train(layer, FORMATS[name], compiled) for layer in LAYERS.values())
        gap = max(abs(a - b) for a, b in zip(theirs, ours, strict=True))
        agree &= gap <= TOLERANCE * theirs[0] and ours[-1] < ours[0]
        print(
            f"{name}, {'compiled' if compiled else 'eager'}: a step takes {their_ms:.2f} ms with timm and {our_ms:.2f} "
            f"with ours. The loss goes from {theirs[0]:.4f} to {theirs[-1]:.4f}, and from {ours[0]:.4f} to "
            f"{ours[-1]:.4f}. The largest gap is {gap:.4f}"
        )
    raise SystemExit(0 if agree else 1)


if __name__ == "__main__":
    main()
