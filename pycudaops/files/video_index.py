"""Lists a video's frames before any work, so that their numbers do not depend on where decoding starts."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from statistics import median_low
from typing import Any

from pycudaops.core.extras import needs_extra
from pycudaops.files.frames import DEFAULT_RATE, Clip, Frame, Place
from pycudaops.files.video import decode, open_video, packets
from pycudaops.images.pictures import MAX_PIXELS

with needs_extra("video", "A video"):
    import av

_CUT_SHORT = Place(0, None, "is cut short")
_LOST = Place(0, None, "is damaged here")

_TIMED_CONTAINERS = {"mp4", "matroska"}
_PROGRESSIVE = 1  # of AVFieldOrder, whose higher values are interlaced
_MOST_REORDERING = 8  # frames between where a packet is stored and where it is shown
_MOST_LOST = 10_000  # frames in one place. A damaged file's times and counts can be any number.


@contextmanager
def _logged_errors() -> Iterator[list[tuple[int, str, str]]]:
    """Demuxers step over damage, and tell only their log."""
    level, skips = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as log:
            yield log
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips)


class _Survey:
    """One pass over the packets, which decodes nothing."""

    def __init__(self, path: Path) -> None:
        self.times: list[Any] = []  # of the whole packets that are shown
        self.keys: list[Any] = []
        self.last_decoding_time, self.is_cut_short = 0, False
        with _logged_errors() as log:
            container, stream = open_video(path)
            with container:
                if stream.width * stream.height > MAX_PIXELS:
                    raise ValueError(f"{path} has more than 100 megapixels a frame. Shrink or crop it")
                opening_errors, end = len(log), self._read(container, stream)
                complaints = [i for i, (_, source, _) in enumerate(log) if source == container.format.name]
                self.rate = Fraction(stream.average_rate or stream.guessed_rate or DEFAULT_RATE)
                # Whole files draw complaints too, about their tags, and their stated length may be a little off.
                self.is_cut_short |= bool(complaints) and end + 1 / self.rate < (container.duration or 0) / av.time_base
                self.is_cut_short |= any(entry.pos >= container.size for entry in stream.index_entries[-1:])
                self.is_cut_short |= container.format.name == "gif" and not _ends_as_a_gif(path)
                self.is_damaged = self.is_cut_short or any(i >= opening_errors for i in complaints)
                self.stated_count = stream.frames
                self.is_timed = self._has_a_frame_at_each_time(container, stream)
                if (self.is_timed or container.format.name == "gif") and not self.is_damaged and len(self.times) > 1:
                    # Where the rate varies, the stated one may be only the usual one.
                    mean = (len(self.times) - 1) / (max(max(self.times) - min(self.times), 1) * stream.time_base)
                    self.rate = self.rate if abs(mean / self.rate - 1) < 0.02 else mean

    def _read(self, container: Any, stream: Any) -> float:
        """Return the second at which the last packet of any stream ends."""
        ends: dict[Any, int] = {}
        for packet in packets(container):
            if packet.pts is not None and not packet.is_corrupt:
                ends[packet.stream] = max(ends.get(packet.stream, 0), packet.pts + (packet.duration or 0))
            if packet.stream is stream:
                self.is_cut_short = packet.is_corrupt
                if packet.is_keyframe and not packet.is_corrupt:
                    self.keys.append(packet.pts)
                if not packet.is_corrupt and not packet.is_discard:
                    self.times.append(packet.pts)
                    self.last_decoding_time = packet.dts or self.last_decoding_time
        return max((float(end * each.time_base) for each, end in ends.items()), default=0)

    def _has_a_frame_at_each_time(self, container: Any, stream: Any) -> bool:
        """Other containers' times may be absent or jump. Interlaced video and VP8 have packets that are no frame."""
        return (
            bool(_TIMED_CONTAINERS.intersection(container.format.name.split(",")) and self.keys)
            and stream.codec_context.field_order <= _PROGRESSIVE
            and stream.name != "vp8"
            and len(set(self.times) - {None}) == len(self.times)
        )


def _ends_as_a_gif(path: Path) -> bool:
    """FFmpeg gives a GIF's unfinished frame as if it were whole."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 64, 0))
        return file.read().rstrip(b"\0\r\n ").endswith(b";")


def _timed_places(survey: _Survey) -> list[Place]:
    keys = sorted(survey.keys)
    # Nothing before the first keyframe can be decoded.
    times = sorted(time for time in survey.times if time >= keys[0])
    places = [Place(time, keys[bisect_right(keys, time) - 1]) for time in times]
    if not survey.is_damaged or len(times) < 2:
        return places
    # Packets are missing. At a steady rate the gaps show where, and the frames keep their numbers.
    gaps = [later - earlier for earlier, later in pairwise(times)]
    usual = median_low(gaps)
    if sum(abs(gap - usual) <= usual / 4 for gap in gaps) < 0.75 * len(gaps):
        return [place for place in places if place.stamp <= survey.last_decoding_time or not survey.is_cut_short]
    missing, filled = _CUT_SHORT if survey.is_cut_short else _LOST, places[:1]
    for place, gap in zip(places[1:], gaps, strict=True):
        filled += [*[missing] * min(round(gap / usual) - 1, _MOST_LOST), place]
    return filled


def _counted_places(path: Path, is_cut_short: bool) -> list[Place]:
    """Decode the whole video, and count."""
    container, stream = open_video(path)
    with container:
        places, count, unsure = list[Place](), 0, 0
        for frame in decode(stream, packets(container, stream)):
            if frame is None and places:
                # It is not known which of the next few frames would have been shown before the lost one.
                places.append(_LOST)
                unsure = _MOST_REORDERING if stream.codec_context.has_b_frames else 0
            elif frame is not None:
                places.append(_LOST if unsure > 0 else Place(count, None))
                count, unsure = count + 1, unsure - 1
    if is_cut_short and places:
        places[-1] = _CUT_SHORT
    return places


def list_frames(path: Path) -> Clip:
    """Frames that are known to be missing are listed too, each with its fault."""
    survey = _Survey(path)
    if survey.is_timed:
        places = _timed_places(survey)
        if survey.is_cut_short:
            places += [_CUT_SHORT] * min(max(survey.stated_count - len(places), 1), _MOST_LOST)
    else:
        places = _counted_places(path, survey.is_cut_short)
    if (whole := sum(not place.fault for place in places)) < 2:
        raise ValueError(
            f"{path} has {'one frame' if whole else 'no frames'}. Give a video, a folder of images, or two images"
        )
    return Clip([Frame(number, path, place) for number, place in enumerate(places, 1)], survey.rate)
