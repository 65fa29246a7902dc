"""Small clips of a pan, in which everything moves 2 px to the left from each frame to the next."""

import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image

from pycudaops.files import records
from pycudaops.files.clips import read_frames

PAN = 2

_photograph = cache(skimage.data.astronaut)


def pan(count, width=64, height=48):
    return [_photograph()[60 : 60 + height, 150 + PAN * i : 150 + PAN * i + width].copy() for i in range(count)]


def save_folder(folder, frames):
    Path(folder).mkdir()
    for number, frame in enumerate(frames, 1):
        Image.fromarray(frame).save(f"{folder}/{number}.png")


def files(folder="out"):
    """Return the content of each file, without the record of them."""
    return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir()) if path.name != records.NAME}


def read(frames):
    """Return each frame's pixels, or its error."""
    with ThreadPoolExecutor(2) as pool:
        return [reading.exception() or reading.result() for reading in list(read_frames(frames, pool))]


def played(path):
    """Return the frames that a plain decode gives, which goes on after errors as FFmpeg does."""
    av, frames = pytest.importorskip("av"), []
    with av.open(f"file:{path}") as container, suppress(av.FFmpegError):
        container.streams.video[0].codec_context.thread_count = 1
        for packet in container.demux(video=0):
            with suppress(av.FFmpegError):
                frames += packet.decode()
    deep = frames and frames[0].format.components[0].bits > 8
    return [frame.to_ndarray(format="gbrp16le" if deep else "rgb24") for frame in frames]


def save_video(path, frames, codec="libx264", pixels="yuv420p", times=None, sound=False, prepare=None, **options):
    """`times` are in thirtieths of a second."""
    av = pytest.importorskip("av")
    streamable = {"movflags": "faststart"} if str(path).endswith(".mp4") else {}
    with av.open(f"file:{path}", "w", options=streamable) as container:
        audio = sound and container.add_stream("aac", 8000, layout="mono")
        quiet = {"x265-params": "log-level=none"} if codec == "libx265" else {}
        stream = container.add_stream(codec, 30, options={"g": "6", "crf": "10", **quiet, **options})
        (encoder := stream.codec_context).thread_count = 1  # So that a clip is the same on any machine.
        encoder.height, encoder.width, encoder.pix_fmt = *frames[0].shape[:2], pixels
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


def encode_still(image, codec, pixels, **options):
    av = pytest.importorskip("av")
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width, encoder.pix_fmt, encoder.options = *image.shape[:2], pixels, options
    return bytes(encoder.encode(av.VideoFrame.from_ndarray(image, pixels))[0])


def packet_places(path):
    """Return the offset and size of each video packet."""
    with pytest.importorskip("av").open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


def remux(source, target, change=None):
    """Copy the video's packets into another container. `change` gives the packets to write in place of each."""
    av = pytest.importorskip("av")
    streamable = {"movflags": "faststart"} if str(target).endswith(".mp4") else {}
    with av.open(str(source)) as old, av.open(str(target), "w", options=streamable) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in old.demux(video=0):
            if packet.size:
                for changed in change(packet) if change else [packet]:
                    changed.stream = stream
                    new.mux(changed)
    return Path(target)


def in_decoding_order(packet):
    """AVI has no presentation times, so a copy of its packets has these."""
    packet.pts = packet.dts
    return [packet]


def with_atom(path, parents, atom, replacing=b""):
    """Put an atom into a MOV whose index is at its end. `parents` are the names of the atoms that lead to its place."""
    content, starts = bytearray(path.read_bytes()), []
    for name in parents:
        starts.append(content.index(name, starts[-1] + 8) - 4 if starts else content.rindex(name) - 4)
    place = content.index(replacing, starts[-1]) - 4 if replacing else starts[-1] + _size(content, starts[-1])
    removed = _size(content, place) if replacing else 0
    content[place : place + removed] = struct.pack(">I", len(atom) + 4) + atom
    for start in starts:
        struct.pack_into(">I", content, start, _size(content, start) + len(atom) + 4 - removed)
    path.write_bytes(content)
    return path


def _size(content, start):
    return struct.unpack_from(">I", content, start)[0]


def cropped(path, width, height, left, top):
    """Give a MOV of 64 x 48 H.264 a clean aperture, which is stored as fractions, and by the offset of its centre."""
    aperture = struct.pack(">8i", width, 1, height, 1, 2 * left + width - 64, 2, 2 * top + height - 48, 2)
    return with_atom(path, [b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"], b"clap" + aperture)
