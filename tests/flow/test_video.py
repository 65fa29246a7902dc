"""Frame n of a video is the nth that FFmpeg plays, however it is reached, and a pair across lost frames fails."""

import random
import re
import struct
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from pycudaops.files.clips import open_clip
from pycudaops.flow import Flow, read_flow
from tests.flow.clips import (
    cropped,
    files,
    in_decoding_order,
    packet_places,
    pan,
    played,
    read,
    remux,
    save_video,
    with_atom,
)

av = pytest.importorskip("av")

COUNT = 20
UNEVEN = np.cumsum(np.arange(COUNT) % 3 + 1).tolist()
B_FRAMES = {"x264-params": "bframes=3:b-adapt=0", "g": "9"}


@pytest.fixture(autouse=True)
def _many_cores(monkeypatch):
    """Decoders behave otherwise with many threads, which most test machines would not give them."""
    monkeypatch.setattr("pycudaops.files.video.core_count", lambda: 8)


def plain(**settings):
    return lambda path: save_video(path, pan(COUNT), **settings)


def copied_from_avi(path):
    return remux(save_video(path.with_suffix(".avi"), pan(COUNT), **B_FRAMES), path, in_decoding_order)


def needing_its_first_packet(path):
    """That packet names the encoder's build, and FFmpeg reads 4:4:4 from an old x264 in another way.

    Here the name is forged, so it is playing that gives a spoiled picture, and a seek that does not.
    """
    content = save_video(path, pan(COUNT), pixels="yuv444p", crf="20").read_bytes()
    path.write_bytes(re.sub(rb"x264 - core \d+", b"x264 - core 148", content))
    return path


def with_two_edits(path):
    """Each edit is its length in ms, and its start in the stream's 512 ticks a frame. They show 6 frames and 9."""
    edits = struct.pack(">8I", 0, 2, 200, 512 * 4, 1 << 16, 300, 512 * 16, 1 << 16)
    return with_atom(save_video(path, pan(24)), [b"moov", b"trak", b"edts"], b"elst" + edits, replacing=b"elst")


def recorded_late(**settings):
    def save(path):
        offset, _ = packet_places(save_video(path, pan(COUNT), **settings))[2]
        path.write_bytes(path.read_bytes()[offset:])
        return path

    return save


def joined(path):
    halves = [save_video(path, half).read_bytes() for half in (pan(COUNT)[:11], pan(COUNT)[11:])]
    path.write_bytes(b"".join(halves))
    return path


def with_a_bad_sei_message(path):
    content = save_video(path, pan(COUNT)).read_bytes()
    path.write_bytes(content.replace(b"\0\0\1\x65", b"\0\0\1\x06\x05\x40abc\x80\0\0\1\x65"))
    return path


CLIPS = {
    **{f"h264.{suffix}": plain(**B_FRAMES) for suffix in ("mp4", "mkv", "ts", "m2ts", "avi", "flv", "h264")},
    **{f"hevc.{suffix}": plain(codec="libx265") for suffix in ("mp4", "ts", "hevc")},
    **{f"mpeg2.{suffix}": plain(codec="mpeg2video", bf="2") for suffix in ("ts", "avi", "mxf", "m2v")},
    **{f"copied.{suffix}": copied_from_avi for suffix in ("mp4", "mkv", "ts")},
    **{f"uneven.{suffix}": plain(times=UNEVEN) for suffix in ("mp4", "mkv", "ts")},
    **{f"sound.{suffix}": plain(sound=True) for suffix in ("mp4", "mkv")},
    "open-gop.mp4": plain(**{"x264-params": "open-gop=1"}),
    "refresh.mp4": plain(**{"x264-params": "intra-refresh=1:bframes=0"}),
    "baseline.mp4": plain(profile="baseline"),
    "interlaced.ts": plain(flags="+ildct"),
    "444.mp4": plain(pixels="yuv444p"),
    "10-bit.mkv": plain(codec="libx265", pixels="yuv420p10le"),
    **{f"mpeg4.{suffix}": plain(codec="mpeg4", bf="2") for suffix in ("avi", "ts")},
    "vp8.webm": plain(codec="libvpx"),
    "vp9.webm": plain(codec="libvpx-vp9"),
    "ffv1.mkv": plain(codec="ffv1"),
    "mjpeg.avi": plain(codec="mjpeg", pixels="yuvj420p"),
    "raw.y4m": plain(codec="wrapped_avframe"),
    "animated.gif": plain(codec="gif", pixels="rgb8"),
    "concat:100%d {a}.mp4": plain(),
}
ODD_CLIPS = {
    "edited.mov": with_two_edits,
    "late.ts": recorded_late(),
    "late-hevc.ts": recorded_late(codec="libx265", **{"x265-params": "log-level=none:b-adapt=0:bframes=3"}),
    "joined.ts": joined,
    "paused.mp4": plain(times=[*range(COUNT - 1), COUNT + 2]),
    "paused-mpeg4.mkv": plain(times=[*range(COUNT - 1), 90], codec="mpeg4", bf="2"),
    "bad-sei.h264": with_a_bad_sei_message,
}


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    folder, makers = tmp_path_factory.mktemp("videos"), CLIPS | ODD_CLIPS | {"old-444.mp4": needing_its_first_packet}
    return lambda name: folder / name if (folder / name).exists() else makers[name](folder / name)


def good_pairs(path, **options):
    """Return the clip, and the frames of each pair that does not fail, by its number."""
    clip = open_clip(path, **options)
    pairs = [(a, b) for a, b in pairwise(clip.frames) if not clip.fault_of_pair(a, b)]
    frames = sorted({frame for pair in pairs for frame in pair}, key=lambda frame: frame.number)
    pixels = dict(zip(frames, read(frames), strict=True))
    return clip, {a.number: (pixels[a].tobytes(), pixels[b].tobytes()) for a, b in pairs}


def neighbours(path):
    return dict(enumerate(pairwise(frame.tobytes() for frame in played(path)), 1))


@pytest.mark.parametrize("name", CLIPS | ODD_CLIPS)
def test_frames_are_those_that_play(video, name):
    expected, (clip, found) = played(video(name)), good_pairs(video(name), for_seeking=True)
    assert (found, clip.faults, clip.gaps) == (neighbours(video(name)), {}, {})
    assert len(expected) == {"edited.mov": 15}.get(name, COUNT) or name.startswith("late")
    draw = random.Random(name)
    for _ in range(4):  # A cluster's worker seeks, and may have only some frames left to do.
        some = sorted(draw.sample(range(len(expected))[draw.randrange(len(expected) - 2) :], 3))
        np.testing.assert_array_equal(read([clip.frames[i] for i in some]), [expected[i] for i in some])


@pytest.mark.parametrize(("name", "opened"), [("h264.mp4", 1), ("h264.mkv", 1), ("old-444.mp4", 2)])
def test_a_seek_is_used_only_if_it_gives_the_frame(video, monkeypatch, name, opened):
    from pycudaops.files import video as module

    frames, play, starts = open_clip(video(name), for_seeking=True).frames, module._play, []

    def play_and_note(*given, **start):
        starts.append(start)
        yield from play(*given, **start)

    monkeypatch.setattr(module, "_play", play_and_note)
    np.testing.assert_array_equal(read(frames[12:]), played(video(name))[12:])
    assert (len(starts), starts[0]["from_time"] > 0) == (opened, True)


def test_only_the_start_of_a_long_video_is_played(tmp_path):
    path = save_video(tmp_path / "long.mp4", pan(COUNT) * 10, **B_FRAMES)
    clip, found = good_pairs(path, last=5)
    assert (len(clip.frames) < 100, [found[n] for n in range(1, 5)]) == (True, list(neighbours(path).values())[:4])


def assert_no_pair_is_wrong(whole, damaged):
    """Return the clip, and how many pairs of true neighbours FFmpeg plays that we do not give."""
    true_pairs, as_played = set(neighbours(whole).values()), neighbours(damaged)
    clip, found = good_pairs(damaged)
    assert all(pair in true_pairs and pair == as_played[number] for number, pair in found.items())
    return clip, sum(pair in true_pairs for pair in as_played.values()) - len(found)


@pytest.mark.parametrize("name", CLIPS)
@pytest.mark.slow
def test_a_video_that_is_cut_anywhere(video, tmp_path, name):
    content, places, draw = video(name).read_bytes(), packet_places(video(name)), random.Random(name)
    for offset, size in draw.sample(places[5:], 6):
        is_inside = draw.random() < 0.6
        (cut := tmp_path / name).write_bytes(content[: offset + is_inside * draw.randrange(size // 2, size - 1)])
        clip, given_up = assert_no_pair_is_wrong(video(name), cut)
        assert given_up <= 4
        if is_inside and size > 40:  # Of a smaller packet there may be only a container's or a codec's header left.
            assert clip.faults[len(clip.frames)] == f"{cut} is cut short"


@pytest.mark.parametrize("name", ["h264.ts", "hevc.ts", "mpeg2.ts", "h264.mkv"])
def test_packets_that_are_lost_in_the_middle(video, tmp_path, name):
    content, places = video(name).read_bytes(), packet_places(video(name))
    for first in range(2, 8):
        (start, _), (end, _) = places[first], places[first + 2]
        hole = bytes(end - start) if name.endswith(".mkv") else b""
        (damaged := tmp_path / name).write_bytes(content[:start] + hole + content[end:])
        clip, _ = assert_no_pair_is_wrong(video(name), damaged)
        assert clip.faults or clip.gaps


@pytest.mark.parametrize("name", ["h264.mp4", "baseline.mp4", "hevc.mp4", "uneven.mkv"])
def test_a_copy_that_lacks_a_packet(video, tmp_path, name):
    """A recording of a camera's stream over a bad network is such a file."""
    for lost in range(1, 4):
        numbers = iter(range(COUNT))
        copy = remux(video(name), tmp_path / name, lambda packet: [packet] * (next(numbers) != lost))  # noqa: B023
        assert_no_pair_is_wrong(video(name), copy)


@pytest.mark.parametrize("kept", range(6, 11))
def test_a_copy_that_stops_among_its_b_frames(video, tmp_path, kept):
    """`ffmpeg -t 10 -c copy` writes such a file, which is whole in every other way."""
    numbers = iter(range(COUNT))
    copy = remux(video("h264.mp4"), tmp_path / "copy.mp4", lambda packet: [packet] * (next(numbers) < kept))
    assert assert_no_pair_is_wrong(video("h264.mp4"), copy)[1] == 0


@pytest.mark.parametrize(
    ("name", "group", "spoiled"), [("a.mp4", "1", [4]), ("a.avi", "1", [4]), ("a.mp4", "6", [4, 5, 6])]
)
def test_a_broken_frame_spoils_those_up_to_the_next_keyframe(tmp_path, name, group, spoiled):
    whole = save_video(tmp_path / name, pan(9), g=group, bf="0", crf="3")
    (offset, size), content = packet_places(whole)[3], bytearray(whole.read_bytes())
    content[offset + size // 2 : offset + size] = bytes(size - size // 2)
    (damaged := whole.with_stem("damaged")).write_bytes(content)
    clip, _ = assert_no_pair_is_wrong(whole, damaged)
    assert clip.faults == dict.fromkeys(spoiled, f"{damaged} is damaged here")


def test_frames_before_the_first_keyframe_fail(tmp_path):
    clip = open_clip(recorded_late(codec="mpeg4", bf="0")(tmp_path / "late.ts"))
    assert list(clip.faults) == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("name", CLIPS | ODD_CLIPS)
def test_the_command_agrees_with_a_plain_decode(video, run, command, tmp_path, monkeypatch, name):
    """A seeded range of frames, and then a wider one that resumes it. Half of the clips are cut short first."""
    monkeypatch.chdir(tmp_path)
    draw, content, places = random.Random(name), video(name).read_bytes(), packet_places(video(name))
    if is_cut := name in CLIPS and draw.random() < 0.5:
        offset, size = draw.choice(places[10:])
        content = content[: offset + size // 2]
    Path(name).write_bytes(content)
    frames, true_pairs = played(name), set(neighbours(video(name)).values())
    first = len(frames) - 6 if is_cut else draw.randrange(1, len(frames) - 3)
    assert run(f"--frames {first + 1}:{first + 2} -o out/{{a}}.flo --no-cuts", name).exit_code in (0, is_cut)
    result = run(f"--frames {first}:{'' if is_cut else first + 3} -o out/{{a}}.flo --no-cuts", name)
    assert (result.exit_code, is_cut or "1 already done" in result.stderr) == (is_cut, True), result.stderr
    flow = Flow(quality="fast", detect_cuts=False, device=command[-1])
    assert f"{first}.flo" in files()
    for output in files():
        a, b = frames[int(Path(output).stem) - 1 :][:2]
        assert (a.tobytes(), b.tobytes()) in true_pairs
        np.testing.assert_array_equal(read_flow(f"out/{output}"), flow.estimate(a, b).forward)


def test_raw_dv(tmp_path):
    path = save_video(tmp_path / "a.dv", [np.resize(frame, (480, 720, 3)) for frame in pan(3)], "dvvideo", "yuv411p")
    assert open_clip(path).rate == Fraction(30000, 1001)
    path.write_bytes(path.read_bytes()[:-9999])
    assert open_clip(path).faults == {3: f"{path} is cut short"}


def test_the_rate_is_the_mean_one(video):
    assert {open_clip(video(name)).rate for name in ("h264.mkv", "h264.h264", "copied.mp4", "joined.ts")} == {30}
    for name in ("uneven.mkv", "uneven.ts"):
        assert open_clip(video(name)).rate == pytest.approx(30 * (COUNT - 1) / (UNEVEN[-1] - UNEVEN[0]), rel=0.01)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_phones_rotation_tag(tmp_path, turns, mirrored):
    path = save_video(
        tmp_path / "phone.mp4", pan(2), prepare=lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored)
    )
    turned = np.rot90(played(path)[1], turns)
    np.testing.assert_array_equal(read(open_clip(path).frames)[1], np.fliplr(turned) if mirrored else turned)


def test_a_turn_in_an_sei_message_holds_for_the_clip(video, tmp_path):
    # A display orientation of 90 degrees anticlockwise, before the first keyframe's slice.
    message, content = b"\0\0\1\x06\x2f\x03\x08\x00\x09\x80", video("h264.h264").read_bytes()
    (path := tmp_path / "turned.h264").write_bytes(content.replace(b"\0\0\1\x65", message + b"\0\0\1\x65", 1))
    np.testing.assert_array_equal(read(open_clip(path).frames[7:]), np.rot90(played(path)[7:], axes=(1, 2)))


@pytest.mark.parametrize("suffix", [".mov", ".mkv"])
@pytest.mark.parametrize(
    ("pixels", "rows", "columns"), [("yuv444p", slice(5, 36), slice(7, 48)), ("yuv420p", slice(4, 34), slice(6, 46))]
)
def test_a_crop_in_the_container(tmp_path, suffix, pixels, rows, columns):
    """The second is what FFmpeg's own command makes of an odd crop, where chroma has half the size."""
    source = cropped(save_video(tmp_path / "source.mov", pan(2), pixels=pixels), width=41, height=31, left=7, top=5)
    path = remux(source, tmp_path / f"copy{suffix}")
    np.testing.assert_array_equal(read(open_clip(path).frames), np.array(played(path))[:, rows, columns])


@pytest.mark.parametrize("width", [64, 65])
@pytest.mark.parametrize("pixels", ["yuv420p", "yuv420p10le", "yuv422p10le", "yuv420p12le", "gbrp12le"])
def test_colours_at_any_width_and_depth(tmp_path, pixels, width):
    originals = pan(2, width, 47)
    found = read(open_clip(save_video(tmp_path / "a.mkv", originals, "ffv1", pixels)).frames)[1]
    assert found.dtype == (np.uint8 if pixels == "yuv420p" else np.uint16)
    assert np.abs(found / np.iinfo(found.dtype).max * 255 - originals[1]).mean() < 3


def test_a_title_that_is_not_utf_8(tmp_path):
    path = tmp_path / "a.avi"
    save_video(path, [np.full((32, 48, 3), 40 * n, np.uint8) for n in range(3)], "mpeg4")
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe9\xffe"))
    assert len(read(open_clip(path).frames)) == 3
