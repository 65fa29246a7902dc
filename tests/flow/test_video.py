"""Videos as users have them give the frames that they show, under the same numbers from wherever decoding starts."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest

from pycudaops.files.clips import open_clip, read_frames
from tests.flow.clips import packet_places, pan, save_video

COUNT = 20
UNEVEN = np.cumsum(np.arange(COUNT) % 3 + 1).tolist()


def read(frames):
    """Return each frame's pixels, or its error."""
    with ThreadPoolExecutor(2) as pool:
        return [reading.exception() or reading.result() for reading in list(read_frames(frames, pool))]


def nearest(pixels, originals):
    levels = pixels / (257 if pixels.dtype == np.uint16 else 1)
    return int(np.argmin([np.abs(levels - original).mean() for original in originals]))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("h264.mp4", {}),
        ("h264.mkv", {}),
        ("h264.ts", {}),
        ("h264.avi", {}),
        ("raw.h264", {}),
        ("open-gop.mp4", {"x264-params": "open-gop=1"}),
        ("hevc.mp4", {"codec": "libx265"}),
        ("10-bit.mov", {"codec": "libx265", "pixels": "yuv420p10le"}),
        ("vp9.webm", {"codec": "libvpx-vp9"}),
        ("uneven.mp4", {"times": UNEVEN}),
        ("uneven.mkv", {"times": UNEVEN}),
        ("sound.mp4", {"sound": True}),
        ("sound.mkv", {"sound": True}),
        ("animated.gif", {"codec": "gif", "pixels": "rgb8"}),
        ("concat:100%d {a}.mp4", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_frames_and_their_numbers(tmp_path, name, settings):
    originals = pan(COUNT)
    frames = open_clip(save_video(tmp_path / name, originals, **settings)).frames
    whole = read(frames)
    assert [nearest(pixels, originals) for pixels in whole] == [frame.number - 1 for frame in frames] == [*range(COUNT)]
    assert whole[0].dtype == (np.uint16 if name.startswith("10-bit") else np.uint8)
    for some in ([5, 6, 19], [11], [1, 17, 18]):
        np.testing.assert_array_equal(read([frames[i] for i in some]), [whole[i] for i in some])


def test_a_varying_rate_is_the_mean_one(tmp_path):
    assert open_clip(save_video(tmp_path / "even.mkv", pan(COUNT))).rate == 30
    rate = open_clip(save_video(tmp_path / "uneven.mkv", pan(COUNT), times=UNEVEN)).rate
    assert rate == pytest.approx(Fraction(30 * (COUNT - 1), UNEVEN[-1] - UNEVEN[0]), rel=0.01)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_phones_rotation_tag(tmp_path, turns, mirrored):
    plain = read(open_clip(save_video(tmp_path / "plain.mp4", pan(2))).frames)[1]
    path = save_video(
        tmp_path / "phone.mp4", pan(2), prepare=lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored)
    )
    turned = np.rot90(plain, turns)
    np.testing.assert_array_equal(read(open_clip(path).frames)[1], np.fliplr(turned) if mirrored else turned)


@pytest.mark.parametrize("whole_packets", [True, False])
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_video_that_is_cut_short_keeps_its_numbers(tmp_path, name, whole_packets):
    expected = read(open_clip(path := save_video(tmp_path / name, pan(COUNT))).frames)
    offset, size = packet_places(path)[14]  # Frames that are shown after this one have been stored before it.
    path.write_bytes(path.read_bytes()[: offset + (0 if whole_packets else size // 2)])
    found = read(open_clip(path).frames)
    good = [i for i, pixels in enumerate(found) if isinstance(pixels, np.ndarray)]
    assert (len(good), "is cut short" in str(found[-1])) == (14, True)
    np.testing.assert_array_equal([found[i] for i in good], [expected[i] for i in good])


def test_a_gif_that_is_cut_short_loses_its_unfinished_frame(tmp_path):
    path = save_video(tmp_path / "a.gif", pan(5), "gif", "rgb8")
    path.write_bytes(path.read_bytes()[:-99])
    assert [isinstance(pixels, ValueError) for pixels in read(open_clip(path).frames)] == [False] * 4 + [True]


@pytest.mark.parametrize("name", ["a.mp4", "a.avi"])
def test_a_broken_frame_keeps_the_others_numbers(tmp_path, name):
    expected = read(open_clip(path := save_video(tmp_path / name, pan(8), g="1")).frames)
    (offset, size), content = packet_places(path)[3], bytearray(path.read_bytes())
    content[offset + size // 2 : offset + size] = np.random.default_rng(0).bytes(size - size // 2)
    path.write_bytes(content)
    found = read(open_clip(path).frames)
    assert isinstance(found.pop(3), ValueError)
    np.testing.assert_array_equal(found, expected[:3] + expected[4:])
