"""Times a training step before and after `convert`, for timm's resnetblur50 and for small U-Nets.

    python scripts/time_training.py [eager | compiled | MODEL]...

It needs timm, and exits 1 if the losses disagree. Each row is prepared in a process of its own, since compiling takes
minutes, and then they are timed one at a time.
"""

import copy
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn

from pycudaops.interop.torch import convert
from pycudaops.testing.timing.everyday import microseconds

CLASSES = 10
TOLERANCE = 0.02  # of the first loss. The two round to bfloat16 after sums in different orders.


def convolutions(given: int, made: int, *, is_volume: bool) -> nn.Module:
    convolution, norm = (nn.Conv3d, nn.BatchNorm3d) if is_volume else (nn.Conv2d, nn.BatchNorm2d)
    pairs = (given, made), (made, made)
    return nn.Sequential(*(nn.Sequential(convolution(a, b, 3, padding=1), norm(b), nn.ReLU()) for a, b in pairs))


class UNet(nn.Module):
    def __init__(self, mode: str, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        block = partial(convolutions, is_volume=(is_volume := mode == "trilinear"))
        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.up = nn.ModuleList(block(a + b, b) for a, b in zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.pool, self.upsample = (nn.MaxPool3d if is_volume else nn.MaxPool2d)(2), nn.Upsample(None, 2, mode)
        self.head = (nn.Conv3d if is_volume else nn.Conv2d)(widths[0], CLASSES, 1)

    def forward(self, x: Tensor) -> Any:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(x := block(self.pool(x) if skips else x))
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([self.upsample(x), skip], dim=1))
        return self.head(x)


class Model(NamedTuple):
    build: Callable[[], nn.Module]
    sides: tuple[int, ...]
    batches: tuple[int, ...]


MODELS = {
    "resnetblur50": Model(partial(timm.create_model, "resnetblur50", num_classes=CLASSES), (224, 224), (8, 128)),
    "nearest": Model(partial(UNet, "nearest"), (128, 128), (8, 128)),
    "bilinear": Model(partial(UNet, "bilinear"), (128, 128), (1, 8, 32, 128)),
    "trilinear": Model(partial(UNet, "trilinear"), (64, 64, 64), (1, 2, 8)),
}
MODES = "eager", "compiled"


def stepper(model: nn.Module, images: Tensor, mode: str) -> Callable[[], Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    forward = torch.compile(model, fullgraph=True) if mode == "compiled" else model

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            scores = forward(images)
            loss: Any = nn.functional.cross_entropy(scores, torch.zeros_like(scores[:, 0], dtype=torch.int64))
        loss.backward()
        optimizer.step()
        return loss.detach()  # type: ignore[no-any-return]

    return step


def time_row(everyone: Any, alone: Any, name: str, batch: int, mode: str) -> bool:
    try:
        build, sides, _ = MODELS[name]
        layout = torch.channels_last if len(sides) == 2 else torch.channels_last_3d
        model: Any = build()
        model.to("cuda", memory_format=layout)
        images = torch.randn(batch, 3, *sides, device="cuda").contiguous(memory_format=layout)
        steps = [stepper(each, images, mode) for each in (model, convert(copy.deepcopy(model)))]
        losses = torch.tensor([[step().item() for step in steps] for _ in range(3)])
        torch.cuda.empty_cache()
    finally:
        everyone.wait()
    with alone:
        before, after = microseconds(steps, torch.cuda.synchronize, rounds=25, seconds=0.05)
        print(
            f"| {name} | {batch} | {mode} | {before / 1e3:.1f} | {after / 1e3:.1f} | {after / before:.2f} |", flush=True
        )
        torch.cuda.empty_cache()
    return bool(losses.diff().abs().max() <= TOLERANCE * losses[0, 0])


def main(*chosen: str) -> None:
    if unknown := set(chosen) - {*MODES, *MODELS}:
        raise SystemExit(f"{min(unknown)} is not one of {', '.join((*MODES, *MODELS))}")
    names, modes = ([each for each in known if each in chosen] or list(known) for known in (MODELS, MODES))
    rows = [(name, batch, mode) for name in names for batch in MODELS[name].batches for mode in modes]
    spawn = multiprocessing.get_context("spawn")
    print(f"PyTorch {torch.__version__}, timm {timm.__version__}\n| model | batch | mode | ms before | after | ratio |")
    with spawn.Manager() as shared, ProcessPoolExecutor(len(rows), spawn) as pool:
        work = partial(time_row, shared.Barrier(len(rows)), shared.Lock())
        if not all(list(pool.map(work, *zip(*rows, strict=True)))):
            raise SystemExit("the losses disagree")


if __name__ == "__main__":
    main(*sys.argv[1:])
