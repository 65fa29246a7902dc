"""Small clips of a pan, in which everything moves 2 px to the left from each frame to the next."""

from fractions import Fraction
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image

PAN = 2

_photograph = cache(skimage.data.astronaut)


def pan(count, width=64, height=48):
    return [_photograph()[60 : 60 + height, 150 + PAN * i : 150 + PAN * i + width].copy() for i in range(count)]


def save_folder(folder, frames):
    Path(folder).mkdir()
    for number, frame in enumerate(frames, 1):
        Image.fromarray(frame).save(f"{folder}/{number}.png")


def save_video(path, frames, codec="libx264", pixels="yuv420p", times=None, sound=False, prepare=None, **options):
    """`times` are in thirtieths of a second."""
    av = pytest.importorskip("av")
    streamable = {"movflags": "faststart"} if str(path).endswith(".mp4") else {}
    with av.open(f"file:{path}", "w", options=streamable) as container:
        audio = sound and container.add_stream("aac", 8000, layout="mono")
        quiet = {"x265-params": "log-level=none"} if codec == "libx265" else {}
        stream = container.add_stream(codec, 30, options={"g": "6", "crf": "10", **quiet, **options})
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pixels
        if prepare:
            prepare(stream)
        for time, image in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*audio.encode(silence), *audio.encode()])
    return Path(path)


def packet_places(path):
    """Return the offset and size of each video packet."""
    with pytest.importorskip("av").open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]
