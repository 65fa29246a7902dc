"""Times `pycudaops flow`, `match --pairs` and `deepmatching` as whole processes, on the GPU.

    python scripts/time_video.py [SCHEDULER]

The clips are pans across a photograph, in the temporary folder, which needs 3 GB. It needs the extras `video` and
`demo`. Given the address of a Dask scheduler whose workers are on this machine, it also runs there.
"""

import hashlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from fractions import Fraction
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

from pycudaops.core.elements import Array
from pycudaops.files import film

PAN = 3  # pixels a frame
COMMAND = (sys.executable, "-m", "pycudaops")
WATCH = ("nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0", "--loop-ms=100")


def pan(width: int, height: int, count: int) -> Iterator[Array]:
    photograph = skimage.data.stereo_motorcycle()[0]
    scene = np.pad(photograph, [(0, height), (0, width + PAN * count), (0, 0)], "symmetric")
    return (scene[:height, PAN * i : PAN * i + width].copy() for i in range(count))


def make_clips() -> None:
    Path("frames").mkdir()
    for number, frame in enumerate(pan(1242, 375, 500), 1):
        Image.fromarray(frame).save(f"frames/{number}.ppm")
    Path("pairs.tsv").write_text("".join(f"frames/{i}.ppm\tframes/{i + 1}.ppm\tout/{i}.txt\n" for i in range(1, 201)))
    with film.recording(Path("1080p.mp4"), Fraction(30)) as add:
        for frame in pan(1920, 1080, 300):
            add(film.prepare(frame))
    os.sync()  # or the first run would wait for the frames to reach the disk


def run(line: str) -> tuple[float, float]:
    """Return the seconds that a command takes, and its peak memory on the host in MB."""
    shutil.rmtree("out", ignore_errors=True)
    Path("out").mkdir()
    start = time.perf_counter()
    process = subprocess.Popen([*COMMAND, *line.split()], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"pycudaops {line} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def time_pair(line: str) -> None:
    first, *warm = (run(line)[0] for _ in range(4))
    print(f"{line}: {first:.2f} s, and then a median of {statistics.median(warm):.2f}", flush=True)


def time_clip(line: str, pairs: int) -> None:
    with subprocess.Popen(WATCH, stdout=subprocess.PIPE, text=True) as watcher:
        seconds, host = run(f"{line} --device gpu")
        watcher.terminate()
        card = max(map(int, watcher.communicate()[0].split())) * 2**20 / 1e6
    print(
        f"{line}: {seconds:.2f} s, {pairs / seconds:.1f} a second, {host:.0f} MB on the host, {card:.0f} on the card",
        flush=True,
    )


def outputs() -> dict[Path, bytes]:
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in Path("out").iterdir()}


def main(scheduler: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        # Linux counts a parent's peak memory as its child's too, so the encoder must not run in this process.
        with ProcessPoolExecutor(1) as other_process:
            other_process.submit(make_clips).result()
        time_pair("flow frames/1.ppm frames/2.ppm -o out/1.flo --picture out/1.png")
        time_pair("deepmatching frames/1.ppm frames/2.ppm")
        time_clip("match --pairs pairs.tsv", 200)
        for frames in (50, 300):
            time_clip(f"flow 1080p.mp4 --frames :{frames} --picture out/film.mp4", frames - 1)
        for frames in (50, 500):
            time_clip(line := f"flow frames --frames :{frames} -o out/{{a}}.flo", frames - 1)
        alone = scheduler and outputs()
        for _ in range(2 if scheduler else 0):  # The first time, the workers start CUDA.
            time_clip(f"{line} --scheduler {scheduler}", 499)
            if outputs() != alone:
                raise SystemExit("the cluster's outputs differ from one process's")


if __name__ == "__main__":
    main(*sys.argv[1:])
