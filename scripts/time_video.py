"""Times `pycudaops flow`, `match --pairs` and `deepmatching` as whole processes, on the GPU.

    python scripts/time_video.py [--footage VIDEO|FOLDER] [--only-flow] [--scheduler ADDRESS]

The clips are made in the temporary folder, which needs 3 GB. Those of 1242 x 375 are from the footage, played forwards
and backwards until there are 500 frames, or else are a pan across a photograph, as the 1080p one is. A pan is much
quicker to decode. It needs the extras `video` and `demo`. The workers of a Dask scheduler must be on this machine.
"""

import argparse
import hashlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import chdir
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np
import skimage.data
from PIL import Image, ImageOps

from pycudaops.core.elements import Array
from pycudaops.files import film, outputs
from pycudaops.files.clips import open_clip, read_frames
from pycudaops.images.pictures import prepare

SIZE, COUNT = (1242, 375), 500
PAN = 3  # pixels a frame
COMMAND = (sys.executable, "-m", "pycudaops")
WATCH = ("nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0", "--loop-ms=100")


def pan(width: int, height: int, count: int) -> Iterator[Array]:
    photograph = skimage.data.stereo_motorcycle()[0]
    scene = np.pad(photograph, [(0, height), (0, width + PAN * count), (0, 0)], "symmetric")
    return (scene[:height, PAN * i : PAN * i + width].copy() for i in range(count))


def load(footage: Path) -> list[Array]:
    """Return the first frames, scaled to cover `SIZE` and cropped to it."""
    frames = open_clip(footage, last=COUNT).frames[:COUNT]
    with ThreadPoolExecutor() as pool:
        images = (prepare("footage", "frame", reading.result()).levels for reading in read_frames(frames, pool))
        in_colour = (np.broadcast_to(levels, (*levels.shape[:2], 3)).clip(0, 255).astype(np.uint8) for levels in images)
        return [np.asarray(ImageOps.fit(Image.fromarray(image), SIZE)) for image in in_colour]


def make_clips(footage: Path | None) -> None:
    images = load(footage) if footage else list(pan(*SIZE, COUNT))
    order = list(islice(cycle([*range(len(images)), *range(len(images) - 2, 0, -1)]), COUNT))
    for folder in ("images", "frames"):
        Path(folder).mkdir()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda i: Image.fromarray(images[i]).save(f"images/{i}.png"), range(len(images))))
    for number, i in enumerate(order, 1):
        os.link(f"images/{i}.png", f"frames/{number}.png")
    Path("pairs.tsv").write_text("".join(f"frames/{i}.png\tframes/{i + 1}.png\tout/{i}.txt\n" for i in range(1, 201)))

    with av.open("clip.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, options={"preset": "veryfast", "crf": "18"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = *SIZE, "yuv444p"  # 4:2:0 cannot have an odd side.
        codec.thread_type = "FRAME"
        for i in order:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(images[i], "rgb24")))
        container.mux(stream.encode())
    with film.recording(Path("1080p.mp4"), Fraction(30)) as add:
        for frame in pan(1920, 1080, 300):
            add(film.prepare(frame))
    os.sync()  # or the first run would wait for the frames to reach the disk


def empty_the_outputs() -> None:
    shutil.rmtree("out", ignore_errors=True)
    Path("out").mkdir()
    os.sync()


def run(line: str) -> tuple[float, float]:
    """Return the seconds that a command takes, and its peak memory on the host in MB."""
    empty_the_outputs()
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


def time_the_disk() -> None:
    """No run can be faster than writing as many files of that size."""
    empty_the_outputs()
    content, start = bytes(8 * SIZE[0] * SIZE[1]), time.perf_counter()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: outputs.write({Path(f"out/{number}.flo"): content}), range(COUNT - 1)))
    print(f"writing {COUNT - 1} .flo files alone: {time.perf_counter() - start:.2f} s", flush=True)


def digests() -> dict[Path, bytes]:
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in Path("out").glob("*.flo")}


def main(footage: Path | None, only_flow: bool, scheduler: str | None) -> None:
    footage = footage and footage.absolute()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        # Linux counts a parent's peak memory as its child's too, so the encoder must not run in this process.
        with ProcessPoolExecutor(1) as other_process:
            other_process.submit(make_clips, footage).result()
        if not only_flow:
            time_pair("deepmatching frames/1.png frames/2.png")
            time_clip("match --pairs pairs.tsv", 200)
        time_pair("flow frames/1.png frames/2.png -o out/1.flo --picture out/1.png")  # This also compiles.
        for frames in (50, 300):
            time_clip(f"flow 1080p.mp4 --frames :{frames} --picture out/film.mp4", frames - 1)
        time_the_disk()
        time_clip("flow frames -o out/{a}.flo", COUNT - 1)
        for frames in (50, COUNT, COUNT):
            time_clip(line := f"flow clip.mp4 --frames :{frames} -o out/{{a}}.flo", frames - 1)
        alone = scheduler and digests()
        for _ in range(2 if scheduler else 0):  # The first time, the workers start CUDA.
            time_clip(f"{line} --scheduler {scheduler}", COUNT - 1)
            if digests() != alone:
                raise SystemExit("the cluster's outputs differ from one process's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--footage", type=Path, help="a video or a folder of frames")
    parser.add_argument("--only-flow", action="store_true", help="leave out the matcher's commands")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="also run on this Dask cluster")
    main(**vars(parser.parse_args()))
