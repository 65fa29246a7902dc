"""Works out, from what was seen while a video played, which frames are spoiled and where frames are lost.

A video stores its packets in the order of decoding, and shows their frames in another order if it has B-frames. Below,
a packet is known by its place in the stored order, and a frame by its index in the shown order.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

MOST_REORDERING = 16  # frames between where a packet is stored and where it is shown, in any codec

_NEARBY = 32  # frames before a step in time, which say what its usual size is


class Counter(NamedTuple):
    """A field of a header, which wraps around."""

    value: int
    modulus: int

    def since(self, earlier: "Counter") -> int:
        return (self.value - earlier.value) % self.modulus


class PictureHeader(NamedTuple):
    order: Counter | None  # counts the frames in the order in which they are shown
    usual_step: int  # of `order`
    frame_num: Counter | None  # In H.264, it counts the reference frames in the stored order.
    is_reference: bool  # in H.264
    restarts: bool  # It is an IDR picture, at which both counts begin again.


class StoredPacket(NamedTuple):
    presentation_time: int | None
    decoding_time: int | None
    is_key: bool
    is_flagged: bool  # The demuxer has marked it as corrupt.
    is_edited_out: bool  # An edit list hides its frame.
    header: PictureHeader | None


class ShownFrame(NamedTuple):
    place: int  # of its packet
    keyframe_place: int  # of the last keyframe shown. The frame may be predicted from any packet from there to its own.


class _TimeStep(NamedTuple):
    """The time from one frame to the next. Where the times say nothing, `usual` is empty and no test holds."""

    size: int = 0
    usual: Sequence[int] = ()  # the steps between decoding times nearby

    @property
    def leaves_no_room(self) -> bool:
        """Whether it is too short for a lost frame. It takes a few other steps to tell."""
        return len(self.usual) > 2 and self.size < 1.5 * min(self.usual)

    @property
    def breaks_the_rate(self) -> bool:
        """Whether the rate is steady, and this step is long enough for a lost frame."""
        if not self.usual:
            return False
        middle = median_low(self.usual)
        is_steady = sum(abs(each - middle) <= middle / 4 for each in self.usual) >= 0.75 * len(self.usual)
        return is_steady and self.size >= 1.5 * middle

    @property
    def is_never_decoded(self) -> bool:
        """Whether it is what a file has at its end if it is cut among its B-frames.

        A variable rate has its long steps between decoding times too, and a pause is longer than any run of B-frames.
        """
        return (
            self.breaks_the_rate
            and self.size <= (MOST_REORDERING + 1) * median_low(self.usual)
            and not any(abs(each - self.size) <= median_low(self.usual) / 4 for each in self.usual)
        )


def _follows_a_lost_reference(before: StoredPacket, packet: StoredPacket) -> bool:
    """H.264's decoder stands another frame in for the lost one, and says nothing."""
    if packet.is_key or not (before.header and before.header.frame_num and packet.header and packet.header.frame_num):
        return False
    return packet.header.frame_num.since(before.header.frame_num) > before.header.is_reference


@dataclass
class Playback:
    """What was seen. Its methods are for when playing has ended."""

    packets: list[StoredPacket] = field(default_factory=list)
    frames: list[ShownFrame] = field(default_factory=list)
    refused: set[int] = field(default_factory=set)
    """The packets that the decoder refused, or whose frames it patched up."""
    skipped_before: set[int] = field(default_factory=set)
    """The packets that the demuxer reached by stepping over something that it could not parse."""
    has_unplaced_damage: bool = False
    """The demuxer complained while the file was opened, which reads some packets ahead. It may only be about a tag."""
    reordering: int = 0
    """How many frames the decoder holds back, to put them in the order in which they are shown."""
    stores_times: bool = False
    """Whether the presentation times are the container's own. FFmpeg makes the others up from the packets it has."""
    has_ended: bool = True
    """False if playing was stopped before the end of the file."""
    lacks_its_end: bool = False
    """The container shows that there should be more."""

    @cached_property
    def _damage(self) -> list[float]:
        """The places of damaged packets, in order. Missing ones are half-way between their neighbours."""
        # What a demuxer stepped over often began inside the packet before.
        damage: set[float] = {place - 1 for place in self.skipped_before}
        damage |= {place for place in self.refused if not self._is_before_the_start(place)}
        first_key = next((place for place, packet in enumerate(self.packets) if packet.is_key), 0)
        if self.frames and self.frames[0].place < first_key:
            damage.add(0)  # The file begins after a keyframe, and FFmpeg predicts from grey in its place.
        for place, packet in enumerate(self.packets):
            if packet.is_flagged and not self._is_join(place):
                # A parser gives out a packet once it has read the next, and passes the next one's flag on with it.
                damage |= {place, min(place + 1, len(self.packets) - 1)}
            if place and _follows_a_lost_reference(self.packets[place - 1], packet):
                damage.add(place - 0.5)
        if self.has_unplaced_damage:
            damage |= {self.frames[i].place - 0.5 for i in range(1, len(self.frames)) if self._step(i).breaks_the_rate}
        if self.lacks_its_end:
            damage.add(len(self.packets) - 0.5)
        return sorted(damage)

    def _is_before_the_start(self, place: int) -> bool:
        """A file may begin with B-frames that need frames from before it. They are not shown, and do no harm."""
        if not self.frames or not 0 < place - self.frames[0].place <= MOST_REORDERING:
            return False
        own, first = self.packets[place].presentation_time, self.packets[self.frames[0].place].presentation_time
        return own is not None and first is not None and own < first

    def _is_join(self, place: int) -> bool:
        """Joining whole MPEG-TS files, such as a stream's segments, flags a packet though nothing is lost."""
        times = [packet.decoding_time or 0 for packet in self.packets[place : place + 3]]
        is_before_key = len(times) == 3 and self.packets[place + 2].is_key
        return is_before_key and times[2] - times[1] < 1.5 * (times[1] - times[0])

    def _first_damage(self, start: float, end: float) -> float | None:
        """Return the first damaged place from `start` to `end`, with both included."""
        index = bisect_left(self._damage, start)
        return self._damage[index] if index < len(self._damage) and self._damage[index] <= end else None

    @property
    def is_cut_short(self) -> bool:
        return self.has_ended and self._first_damage(len(self.packets) - 1, len(self.packets)) is not None

    def spoiled_frames(self) -> dict[int, bool]:
        """Return the frames that are damaged, or may be predicted from damage. True is for damage at the very end."""
        found = ((i, self._first_damage(frame.keyframe_place, frame.place)) for i, frame in enumerate(self.frames))
        end = len(self.packets) - 2
        return {index: self.is_cut_short and place >= end for index, place in found if place is not None}

    def frames_after_gaps(self) -> list[int]:
        """Return the frames that follow lost ones, or that may."""
        found = []
        for index in range(1, len(self.frames)):
            # A lost packet's frame may belong before any frame that the decoder was still holding back at that point.
            held_back = self.frames[index : index + self.reordering + 1]
            is_at_the_end = self.has_ended and len(held_back) <= self.reordering
            reached = len(self.packets) if is_at_the_end else max(frame.place for frame in held_back)
            if self._first_damage(self.frames[index - 1].keyframe_place, reached) is not None:
                is_suspect = True
            elif (jumps := self._order_jumps(index, is_at_the_end)) is not None:
                is_suspect = jumps
            else:
                is_suspect = is_at_the_end and self._step(index).is_never_decoded
            if is_suspect and not (self._has_true_times and self._step(index).leaves_no_room):
                found.append(index)
        return found

    def _order_jumps(self, index: int, is_at_the_end: bool) -> bool | None:
        """Return whether the codec's count of frames skips one before this frame, or None if it cannot tell."""
        place = self.frames[index].place
        step, header = self._order_step(index, across_keyframes=is_at_the_end), self.packets[place].header
        if step is None or header is None:
            return None
        if step < 2 * header.usual_step:
            return False
        around = self.packets[max(place - MOST_REORDERING, 0) : place + MOST_REORDERING]
        if any(packet.is_edited_out for packet in around):  # An edit skips frames on purpose.
            return None
        # An encoder may count in longer steps, which then shows in the frames nearby.
        nearby = range(max(index - MOST_REORDERING, 1), min(index + MOST_REORDERING, len(self.frames)))
        steps = list(filter(None, (self._order_step(other) for other in nearby if other != index)))
        return len(steps) < 3 or step >= 2 * min(steps)

    def _order_step(self, index: int, across_keyframes: bool = False) -> int | None:
        """Return how far the codec's count moves on at this frame, or 0 where it begins again.

        It may also jump at a keyframe where two recordings are joined, so the step there is given only if asked for.
        """
        first, second = (frame.place for frame in self.frames[index - 1 : index + 1])
        keys = [packet for packet in self.packets[first + 1 : second + 1] if packet.is_key]
        before, own = self.packets[first].header, self.packets[second].header
        if any(key.header and key.header.restarts for key in keys):
            return 0
        if not (before and own and own.order) or (keys and not across_keyframes):
            return None
        if keys and own.order.value == 0:  # MPEG-2 has no IDR pictures, and begins again at any group.
            return 0
        # HEVC leaves the count out of an IDR picture, where it is 0.
        earlier = before.order or (before.restarts and own.order._replace(value=0))
        return own.order.since(earlier) if earlier else None

    def _step(self, index: int) -> _TimeStep:
        start = max(index - _NEARBY, 0)
        places = [frame.place for frame in self.frames[start : index + MOST_REORDERING]]
        shown = [time for place in places if (time := self.packets[place].presentation_time) is not None]
        if len(shown) < len(places) or any(later <= earlier for earlier, later in pairwise(shown)):
            return _TimeStep()
        # Between two frames there may be packets that are not shown, such as second fields. Only the steps over
        # the fewest of those count.
        decoded = [(place, time) for place in sorted(places) if (time := self.packets[place].decoding_time) is not None]
        steps = [(later[0] - earlier[0], later[1] - earlier[1]) for earlier, later in pairwise(decoded)]
        fewest = min((packets for packets, _ in steps), default=0)
        usual = [time for packets, time in steps if packets == fewest and time > 0]
        return _TimeStep(shown[index - start] - shown[index - start - 1], usual)

    @cached_property
    def _has_true_times(self) -> bool:
        """Times that only count the packets would hide a loss. A copy of an AVI has those, in any container."""
        times = [packet.presentation_time or 0 for packet in self.packets]
        is_reordered = any(later < earlier for earlier, later in pairwise(times))
        return self.stores_times and (is_reordered or not self.reordering)
