"""Lists a video's frames before any work, by playing it. Only that numbers them rightly in every format."""

import re
import sys
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from math import inf
from pathlib import Path
from typing import Any

from pycudaops.core.extras import needs_extra
from pycudaops.files.frames import DEFAULT_RATE, Clip, Frame, Landmark
from pycudaops.files.video import VideoReader, logged, open_video, packets
from pycudaops.files.video_ends import Ending
from pycudaops.files.video_headers import HeaderReader
from pycudaops.files.video_losses import MOST_REORDERING, Playback, ShownFrame, StoredPacket
from pycudaops.files.video_pixels import Framing, checksum, framing_of
from pycudaops.images.pictures import MAX_PIXELS

with needs_extra("video", "A video"):
    import av

_THREADS = 16  # Nothing else runs yet, and FFmpeg gains little from more.
_MOST_LOST = 10_000  # frames at the end. A damaged file's stated count can be any number.
_LONGEST_PAUSE = 10  # seconds. In formats whose clock may jump, FFmpeg takes a longer step for a jump.
_PLAYLISTS = ("concat", "dash", "hls", "imf")
_TIMED_CONTAINERS = {"mp4", "matroska", "mpegts", "flv", "nut"}  # These store every frame's presentation time.


def _description(container: Any, stream: Any) -> str:
    """Return what `ffmpeg -i` prints about the stream."""
    with logged(av.logging.INFO):
        _, *parts = re.split(r"^ +Stream #0:(\d+)", container.dumps_format(), flags=re.MULTILINE)
    return str(dict(zip(parts[::2], parts[1::2], strict=True)).get(str(stream.index), ""))


class _Survey:
    """Plays the video once, as far as is needed to judge the frames up to `last`. Those `to_check` get a checksum."""

    def __init__(self, path: Path, last: float, to_check: range, threads: int, is_strict: bool) -> None:
        self.playback, self.checksums = Playback(), dict[int, int]()
        self.framing, self._to_check, self._path = Framing(), to_check, path
        with logged(av.logging.ERROR) as log:
            container, stream = open_video(path, threads, is_strict)
            with container:
                if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
                    raise ValueError(f"{path} has more than 100 megapixels a frame. Shrink or crop it")
                self._description, self._headers = _description(container, stream), HeaderReader(stream)
                self._play(container, stream, log, most_frames=last + 4 * MOST_REORDERING)
                self.codec, self.stated_count = stream.codec_context.name, stream.frames
                self.stated_rate = Fraction(stream.guessed_rate or DEFAULT_RATE)
                self.pixel_aspect = Fraction(stream.sample_aspect_ratio or 1)
                self.time_base, self.is_playlist = stream.time_base, container.format.name in _PLAYLISTS
                self.clock_may_jump = bool(container.format.flags & av.format.Flags.ts_discont.value)

    @property
    def is_flawless(self) -> bool:
        """With threads, an error comes some packets late, and PyAV may drop it. Then a frame is missing."""
        expected = sum(not packet.is_edited_out for packet in self.playback.packets)
        return not self.playback.refused and len(self.playback.frames) == expected

    def _play(self, container: Any, stream: Any, log: list[tuple[int, str, str]], most_frames: float) -> None:
        playback, ending, end = self.playback, Ending(self._path, container, stream), 0.0

        def has_complained() -> bool:
            """Demuxers step over damage, and tell only their log. A raw stream's name is its decoder's too."""
            entries = [log.pop(0) for _ in range(len(log))]
            messages = [
                message
                for level, source, message in entries
                if level <= av.logging.ERROR and source == container.format.name != stream.codec_context.name
            ]
            playback.lacks_its_end |= any("ended prematurely" in message for message in messages)
            return bool(messages)

        def give_up() -> None:
            playback.lacks_its_end = True

        playback.has_unplaced_damage = has_complained()
        for packet in packets(container, on_error=give_up):
            if has_complained():
                playback.skipped_before.add(len(playback.packets))
            if packet.pts is not None and not packet.is_corrupt:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream:
                ending.add(packet)
                self._decode(stream, packet)
            if len(playback.frames) >= most_frames:
                playback.has_ended = False
                break
        complained = has_complained() or playback.has_unplaced_damage
        self._decode(stream, None)
        playback.reordering = stream.codec_context.reorder_depth
        playback.stores_times = not _TIMED_CONTAINERS.isdisjoint(container.format.name.split(","))
        if playback.packets and playback.has_ended:
            # Whole files draw complaints too, about their tags, and their stated length may be a little off.
            slack = 1 / (stream.guessed_rate or DEFAULT_RATE)
            is_short = complained and end + slack < (container.duration or inf) / av.time_base
            playback.lacks_its_end |= is_short or ending.promises_more()
            if ending.is_inside_a_frame():
                playback.refused.add(len(playback.packets) - 1)

    def _decode(self, stream: Any, packet: Any) -> None:
        """None asks for the frames that the decoder still holds."""
        playback = self.playback
        if packet is not None:
            stored = StoredPacket(
                presentation_time=packet.pts,
                decoding_time=packet.dts,
                is_key=packet.is_keyframe,
                is_flagged=packet.is_corrupt,
                is_edited_out=packet.is_discard,
                header=self._headers.read(packet),
            )
            playback.packets.append(stored)
            # The decoder hands a packet's time on to its frame, so this tells which packet each frame came from.
            packet.pts = len(playback.packets) - 1
        latest = len(playback.packets) - 1
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            playback.refused.add(latest)
            return
        for frame in frames:
            self._note(frame, place=latest if frame.pts is None else min(frame.pts, latest))

    def _note(self, frame: Any, place: int) -> None:
        playback = self.playback
        if playback.frames:
            keyframe_place = place if frame.key_frame else playback.frames[-1].keyframe_place
        else:
            self.framing = framing_of(frame, self._description)
            self.framing.pixels(frame, self._path)  # Colours that cannot be converted are refused before any work.
            keys = [earlier for earlier, packet in enumerate(playback.packets[: place + 1]) if packet.is_key]
            keyframe_place = max(keys, default=0)
        if frame.is_corrupt:
            playback.refused.add(place)
        playback.frames.append(ShownFrame(place, keyframe_place))
        if len(playback.frames) in self._to_check:
            self.checksums[len(playback.frames)] = checksum(frame)

    def landmark(self, number: int) -> Landmark | None:
        if number not in self.checksums:
            return None
        own, key = (self.playback.packets[place] for place in self.playback.frames[number - 1])
        if own.presentation_time is None or key.presentation_time is None:
            return None
        # Some containers seek by one kind of time and some by the other. The earlier is safe with both.
        keyframe_time = key.presentation_time if key.decoding_time is None else key.decoding_time
        return Landmark(keyframe_time, own.presentation_time, self.checksums[number])

    def mean_rate(self, frames: Sequence[ShownFrame]) -> Fraction:
        """Return the rate at which these frames last as long as they do in the video."""
        stored = self.playback.packets
        timed = [index for index, frame in enumerate(frames) if stored[frame.place].presentation_time is not None]
        if len(timed) < 2:
            return self.stated_rate
        in_order = [stored[place] for place in sorted(frames[index].place for index in timed)]
        period, jumped = 1 / (self.stated_rate * self.time_base), 0
        times = [in_order[0].presentation_time or 0]
        for earlier, later in pairwise(in_order):
            step = (later.decoding_time or 0) - (earlier.decoding_time or 0)
            if self.clock_may_jump and not 0 <= step * self.time_base <= _LONGEST_PAUSE:
                jumped += step - round(period)
            times.append((later.presentation_time or 0) - jumped)
        span, steps = max(times) - min(times), timed[-1] - timed[0]
        # Times are rounded to the stream's units, so a steady rate is better told by the stated one.
        if span <= 0 or abs(span - period * steps) <= min(period / 2, 2):
            return self.stated_rate
        return Fraction(steps / (span * self.time_base))


def _survey(path: Path, last: float, to_check: range) -> tuple[_Survey, bool]:
    """Also return whether the decoder met damage."""
    if (quick := _Survey(path, last, to_check, threads=_THREADS, is_strict=True)).is_flawless:
        return quick, False
    # One thread tells exactly which packet is damaged. A lenient decoder numbers the frames as FFmpeg plays them, and
    # most decoders admit to damage only when they are strict. H.264's marks every frame that it patches up, and when
    # strict it also refuses whole frames for a bad SEI message.
    lenient = _Survey(path, last, to_check, threads=1, is_strict=False)
    if lenient.codec != "h264":
        lenient.playback.refused |= _Survey(path, last, range(0), threads=1, is_strict=True).playback.refused
    return lenient, bool(lenient.playback.refused)


def list_frames(path: Path, first: int, last: int | None, for_seeking: bool) -> Clip:
    """Frames that are missing from the end are listed too, each with its fault."""
    to_check = range(first, last + 1 if last else sys.maxsize) if for_seeking else range(0)
    survey, is_damaged = _survey(path, last or inf, to_check)
    playback, reader = survey.playback, VideoReader(survey.framing, is_damaged)
    cut_short, damaged = f"{path} is cut short", f"{path} is damaged here"
    count = played = len(playback.frames)
    faults = {index + 1: cut_short if at_end else damaged for index, at_end in playback.spoiled_frames().items()}
    gaps = {
        index + 1: cut_short if playback.has_ended and index >= played - playback.reordering else damaged
        for index in playback.frames_after_gaps()
    }
    if playback.is_cut_short and played:
        # At least one frame must fail, so that the loss is reported.
        count += min(max(survey.stated_count - played, played not in faults), _MOST_LOST)
        faults |= dict.fromkeys(range(played + 1, count + 1), cut_short)
    return Clip(
        [Frame(number, path, reader, survey.landmark(number)) for number in range(1, count + 1)],
        faults,
        gaps,
        rate=survey.mean_rate(playback.frames[first - 1 : last]),
        pixel_aspect=1 / survey.pixel_aspect if survey.framing.is_transposed else survey.pixel_aspect,
        is_playlist=survey.is_playlist,
    )
