"""Times `pycudaops deepmatching` and `pycudaops match --pairs` as whole processes, on the GPU.

    python scripts/time_video.py [SCHEDULER]

The clip is a pan across a random picture, in the temporary folder. Given the address of a Dask scheduler whose workers
are on this machine, it also runs there.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from pycudaops.testing.matcher_timings import moved_pair

WIDTH, HEIGHT, PAIRS, PAN = 1242, 375, 200, 3
COMMAND = (sys.executable, "-m", "pycudaops")
WATCH = ("nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0", "--loop-ms=100")


def run(*arguments: str | Path) -> tuple[float, float]:
    """Return the seconds that the command takes, and its peak memory on the host in MB."""
    start = time.perf_counter()
    process = subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"pycudaops {arguments[0]} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def time_list(folder: Path, count: int, suffix: str, *options: str) -> list[bytes]:
    (path := folder / "list").write_text("".join(f"{i}.ppm\t{i + 1}.ppm\t{i}{suffix}\n" for i in range(count)))
    with subprocess.Popen(WATCH, stdout=subprocess.PIPE, text=True) as watcher:
        seconds, host = run("match", "--pairs", path, "--overwrite", "--device", "gpu", *options)
        watcher.terminate()
        device = max(map(int, watcher.communicate()[0].split())) * 2**20 / 1e6
    what = " ".join([f"{count} pairs to {suffix}", *options])
    print(
        f"{what}: {seconds:.2f} s, {count / seconds:.1f} a second, {host:.0f} MB on the host, {device:.0f} on the card"
    )
    return [(folder / f"{i}{suffix}").read_bytes() for i in range(count)]


def main(scheduler: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, scene = Path(name), moved_pair(WIDTH + PAN * PAIRS, HEIGHT, (0, 0))[0]
        for i in range(PAIRS + 1):
            Image.fromarray(scene[:, PAN * i : PAN * i + WIDTH]).save(folder / f"{i}.ppm")
        first, *warm = (run("deepmatching", folder / "0.ppm", folder / "1.ppm")[0] for _ in range(8))
        print(
            f"deepmatching: {first:.2f} s, and then a median of {statistics.median(warm):.2f}, at most {max(warm):.2f}"
        )
        time_list(folder, 20, ".txt")
        alone = time_list(folder, PAIRS, ".txt")
        time_list(folder, 20, ".flo")
        for _ in range(2 if scheduler else 0):  # The first time, the workers start CUDA.
            if time_list(folder, PAIRS, ".txt", "--scheduler", str(scheduler)) != alone:
                raise SystemExit("the cluster's outputs differ from one process's")


if __name__ == "__main__":
    main(*sys.argv[1:])
