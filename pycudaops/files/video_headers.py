"""The counters in a codec's picture headers. They jump where a frame is lost, whatever the container's times say.

A decoder does not give them out, but FFmpeg's filter `trace_headers` writes each field of a header to the log.
"""

import re
from contextlib import suppress
from typing import Any

from pycudaops.core.extras import needs_extra
from pycudaops.files.video import logged
from pycudaops.files.video_losses import Counter, PictureHeader

with needs_extra("video", "A video"):
    import av

_ORDER_STEPS = {"h264": 2, "hevc": 1, "mpeg2video": 1}  # from one frame to the next. H.264 counts fields.

# A line of the log has a field's name, its bits, and its value.
_ORDER = re.compile(r"(?:pic_order_cnt_lsb|temporal_reference) +([01]+) =")
_FRAME_NUM = re.compile(r" frame_num +([01]+) =")
_REFERENCE_SLICE = re.compile(r" nal_ref_idc +(?!00)[01]+ = \d\n.* = [15]\n")  # The next line is the unit's type.
_RESET = re.compile(r" memory_management_control_operation\S* +[01]+ = 5\n")  # H.264's rare way to zero both counts
_IDR_SLICE = {"h264": re.compile(r" idr_pic_id "), "hevc": re.compile(r" nal_unit_type +[01]+ = (1[6-9]|20)\n")}


def _counter(found: re.Match[str] | None) -> Counter | None:
    return Counter(value=int(found[1], 2), modulus=2 ** len(found[1])) if found else None


class HeaderReader:
    """Give it a stream's packets in order."""

    def __init__(self, stream: Any) -> None:
        self._codec, self._tracer = stream.codec_context.name, None
        if self._codec in _ORDER_STEPS:
            with logged(av.logging.INFO), suppress(av.FFmpegError):
                self._tracer = av.BitStreamFilterContext("trace_headers", stream)

    def read(self, packet: Any) -> PictureHeader | None:
        """Return None for another codec, or for a header that cannot be parsed or compared with its neighbours'."""
        if self._tracer is None:
            return None
        try:
            with logged(av.logging.INFO, of_this_thread=True) as log:
                self._tracer.filter(av.Packet(bytes(packet)))  # The filter takes the packet that it is given.
        except av.FFmpegError:
            return None
        trace, idr_slice = "".join(message for _, _, message in log), _IDR_SLICE.get(self._codec)
        if _RESET.search(trace):
            return None
        return PictureHeader(
            order=_counter(_ORDER.search(trace)),
            usual_step=_ORDER_STEPS[self._codec],
            frame_num=_counter(_FRAME_NUM.search(trace)),
            is_reference=bool(_REFERENCE_SLICE.search(trace)),
            restarts=bool(idr_slice and idr_slice.search(trace)),
        )
