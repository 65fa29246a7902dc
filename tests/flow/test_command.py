"""`pycudaops flow`, on pairs, folders and videos, in one process and on a Dask cluster."""

import os
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image

from pycudaops.files import flow_formats
from pycudaops.flow import Flow, colour_flow, read_flow, write_flow
from tests.flow.clips import PAN, files, packet_places, pan, save_folder, save_video


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_folder("clip", pan(4))


def picture(path):
    return np.asarray(Image.open(path))


def film(path):
    with pytest.importorskip("av").open(path) as container:
        return container.streams[0].average_rate, [frame.to_ndarray(format="rgb24") for frame in container.decode()]


def test_a_pairs_products_are_the_librarys(run, command):
    a, b = pan(2)
    motion = Flow(quality="fast", device=command[-1]).estimate(a, b)
    write_flow("truth.npy", motion.forward + np.array([1.2, 1.6]))
    outputs = "-o f.flo -o f.npy --backward b.flo --valid v.png --backward-valid w.pgm --picture p.png --warped b.ppm"
    result = run(f"clip/1.png clip/2.png {outputs} --truth truth.npy")
    assert (result.exit_code, result.output) == (0, "mean error 2.000 px, 0.000 within 1 px, 1.000 within 3 px\n")
    for name, expected in {"f.flo": motion.forward, "f.npy": motion.forward, "b.flo": motion.backward}.items():
        np.testing.assert_array_equal(read_flow(name), expected)
    np.testing.assert_array_equal(picture("v.png"), 255 * motion.forward_valid)
    np.testing.assert_array_equal(picture("w.pgm"), 255 * motion.backward_valid)
    np.testing.assert_array_equal(picture("p.png"), colour_flow(motion.forward))
    assert np.abs(picture("b.ppm") - a.astype(int))[motion.forward_valid].mean() < 1
    assert run("clip/1.png clip/2.png").stdout.startswith("mean motion ")


def test_a_folder_goes_in_natural_order_whatever_its_formats(run):
    Path("mixed/1.png").mkdir(parents=True)
    frames = pan(3)
    Image.fromarray(frames[0]).convert("RGBA").save("mixed/f2.PNG")
    Image.fromarray(frames[1]).save("mixed/F9{b}%s.ppm")
    Image.fromarray(frames[2]).save("mixed/f10.bmp")
    for other in ("._f2.PNG", "notes.txt", "Thumbs.db"):
        Path("mixed", other).write_text("no image")
    assert (
        run("mixed -o out/{{{name}}}_{a:03d}_{b}.flo").exit_code
        == run("clip --frames :3 -o plain/{a}.flo").exit_code
        == 0
    )
    assert files() == {"{f2}_001_2.flo": files("plain")["1.flo"], "{F9{b}%s}_002_3.flo": files("plain")["2.flo"]}


def test_step_and_frames(run):
    save_folder("long", pan(20, width=160))
    assert run("long --step 2 --frames 3:6 -o out/{a}-{b}.flo").exit_code == 0
    assert run("long --step 17 --frames 2:99 -o out/{a}-{b}.flo").exit_code == 0
    motions = {name: round(np.median(read_flow(f"out/{name}")[..., 0]) / -PAN) for name in files()}
    assert motions == {"3-5.flo": 2, "4-6.flo": 2, "2-19.flo": 17, "3-20.flo": 17}


@pytest.mark.parametrize("suffix", ["flo", "png", "npy", "pfm"])
def test_a_cut_is_listed_and_has_unknown_flow(run, suffix):
    Image.fromarray(skimage.data.coffee()[100:148, 300:364]).save("clip/5.png")
    outputs = f"-o out/{{a}}.{suffix} --backward out/b{{a}}.{suffix} --picture out/{{a}}.ppm --valid out/{{a}}.pgm"
    result = run(f"clip --frames 3: {outputs}")
    assert (result.exit_code, result.stderr.splitlines()[:-1]) == (0, ["Cut: frames 4 and 5"])
    assert [np.isnan(read_flow(f"out/{name}.{suffix}")).mean() for name in ("3", "b3", "4", "b4")] == [0, 0, 1, 1]
    assert not picture("out/4.ppm").any()
    assert not picture("out/4.pgm").any()


def test_a_cut_between_two_images(run):
    Image.fromarray(skimage.data.coffee()[100:148, 300:364]).save("other.png")
    assert "this is a cut" in run("clip/4.png other.png -o a.flo").stderr
    assert np.isnan(read_flow("a.flo")).all()
    assert not run("clip/4.png other.png --no-cuts -o a.flo").stderr
    assert np.abs(read_flow("a.flo")).mean() > 0


def test_a_pair_whose_motion_its_format_cannot_hold_fails_and_writes_nothing(run, monkeypatch):
    monkeypatch.setattr(flow_formats, "_KITTI_STEPS", 2**16)  # The format then ends at half a pixel.
    for source in ("clip/1.png clip/2.png", "clip --frames :2"):
        result = run(f"{source} -o out/{{a}}.flo -o out/{{a}}.png")
        assert (result.exit_code, "Write .flo" in result.stderr) == (1, True), result.output
        assert not files()


@pytest.mark.slow
def test_a_turn_is_searched_for_when_asked(run):
    Image.fromarray(image := skimage.data.astronaut()[30:190, 140:300]).save("a.png")
    Image.fromarray(np.rot90(image)).save("b.png")
    assert not run("a.png b.png --max-rotation 90 -o a.flo").stderr
    y, x = np.indices(image.shape[:2])
    assert np.abs(read_flow("a.flo") - np.dstack([y - x, 159 - x - y])).mean() < 0.2
    result = run("a.png b.png --max-scale 0.5")
    assert (result.exit_code, "max_scale is 0.5, but must be from 1 to 8" in result.stderr) == (2, True)


@pytest.mark.parametrize("step", [1, 3])
def test_a_frame_is_described_once(run, monkeypatch, step):
    save_folder("long", pan(7))
    describe, names = Flow._describe, []
    monkeypatch.setattr(Flow, "_describe", lambda *given, **like: names.append(given[1]) or describe(*given, **like))
    assert run(f"long --step {step} -o out/{{a}}.flo").exit_code == 0
    assert sorted(names) == [f"long/{number}.png" for number in range(1, 8)]


def test_a_gap_in_a_folder_fails_by_name(run):
    for old, new in enumerate((1001, 1002, 1004, 1005), 1):
        Path(f"clip/{old}.png").rename(f"clip/shot.{new}.png")
    result = run("clip -o out/{name}.flo")
    assert (result.exit_code, list(files())) == (1, ["shot.1001.flo", "shot.1004.flo"])
    gap = "frames are missing between clip/shot.1002.png and clip/shot.1004.png"
    assert result.stderr.startswith(f"Failed: frames 2 and 3: {gap}\n")
    assert run("clip --step 2").stderr.startswith(f"Failed: frames 1 to 4: {gap}\n")


def test_running_out_of_memory_is_named(run, monkeypatch):
    def no_memory(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr(Flow, "_describe", no_memory)
    assert run("clip/1.png clip/2.png").stderr.startswith("Error: the host is out of memory")
    assert run("clip").stderr.startswith("Failed: frames 1 to 4: out of memory")


def test_bad_frames_fail_only_their_own_pairs(run):
    save_folder("bad", pan(8))
    Path("bad/3.png").write_bytes(Path("bad/3.png").read_bytes()[:999])
    Image.fromarray(pan(1, width=50)[0]).save("bad/8.png")
    Image.open("bad/6.png").convert("L").save("bad/6.png")
    result = run("bad -o out/{a}.flo")
    assert (result.exit_code, list(files())) == (1, ["1.flo", "4.flo", "5.flo", "6.flo"])
    broken, resized, summary = result.stderr.splitlines()
    assert broken.startswith("Failed: frames 2 to 4: bad/3.png is cut short")
    assert resized.startswith("Failed: frames 7 and 8: bad/7.png is 64 x 48 and bad/8.png is 50 x 48")
    assert summary.endswith("3 failed.")


def test_a_video_with_odd_sides_to_flow_and_a_film(run):
    save_video("odd.webm", pan(4, 65, 47), "libvpx-vp9")
    assert run("odd.webm -o out/{name}{a}.flo --picture {name}.mp4 --picture-scale 4").exit_code == 0
    rate, pictures = film("odd.mp4")
    assert (rate, np.shape(pictures), list(files())) == (30, (3, 48, 66, 3), ["odd1.flo", "odd2.flo", "odd3.flo"])
    flow = read_flow("out/odd3.flo")
    assert np.abs(flow - (-PAN, 0)).mean() < 0.2
    assert np.abs(pictures[2][:47, :65] - colour_flow(flow, 4).astype(int)).mean() < 4


def test_a_video_that_is_cut_short_gives_what_it_has(run):
    path = save_video("cut.mp4", pan(6), bf="0")
    path.write_bytes(path.read_bytes()[: packet_places(path)[3][0] + 9])
    result = run("cut.mp4 -o out/{a}.flo --picture film.mp4")
    assert (result.exit_code, list(files())) == (1, ["1.flo", "2.flo"])
    assert result.stderr.startswith("Failed: frames 3 to 6: cut.mp4 is cut short\n2 computed")
    assert [bool(shown.max() > 9) for shown in film("film.mp4")[1]] == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("none.mp4", "none.mp4 cannot be read"),
        ("notes.txt", "is not a video"),
        ("clip/1.png", "has one frame"),
        (".", "holds no images"),
        ("/dev/null", "is a pipe or a device"),
        ("clip --frames 4:9", "leave no pair"),
        ("v.mp4 --frames 1:2 --step 2", "leave no pair"),
        ("ycgco.mp4 -o out/{a}.flo", "ycgco.mp4 has the colour matrix YCgCo"),
        ("v.mp4 --picture null.mp4", "is a pipe or a device"),
        ("clip -o out/a.flo", "Put {a} in it"),
        ("v.mp4 -o out/{name}.flo", "Put {a} in it"),
        ("clip -o out/{a}.txt", "must end in one of"),
        ("clip -o out/{a}.flo --backward out/{b}.flo", "two outputs are named out/2.flo"),
        ("clip -o out/{a}.png --valid ./out/../out/{a}.png", "two outputs"),
        ("clip --valid clip/{b}.png", "both an input and an output"),
        ("clip --valid clip/mask{a}.png", "would be taken for a frame"),
        ("v.mp4 --picture {name}.mp4", "both an input and an output"),
        ("clip --picture {a}.mp4", "one film"),
        ("clip --picture a.mp4 --scheduler 127.0.0.1:1", "cannot go with --scheduler"),
        ("clip -o notes.txt/{a}.flo", "cannot be written"),
        *[
            (f"clip -o out/{{a}}{field}.flo", "placeholder")
            for field in ("{a.real}", "{}", "{a!r}", "{a:{b}}", "{a:999d}")
        ],
        ("clip -o out/{a.flo", "lone brace"),
        ("clip/1.png clip/2.png --picture clip/2.png", "both an input and an output"),
        ("clip/1.png clip/2.png --picture a.mp4", "must end in one of"),
        ("clip/1.png clip/2.png -o t.flo --truth t.flo", "both an input and an output"),
        ("clip/1.png clip/2.png -o out/a.flo --truth t.flo", "t.flo is 3 x 2"),
        ("clip/1.png notes.txt -o out/a.flo", "is not an image"),
    ],
)
def test_refused_in_one_line_before_any_work(run, line, message):
    Path("notes.txt").write_text("Some words.\n" * 999)
    write_flow("t.flo", np.zeros((2, 3, 2)))
    save_video("v.mp4", pan(2))
    save_video("ycgco.mp4", pan(2), **{"x264-params": "colormatrix=YCgCo"})
    os.mkfifo("null.mp4")
    before = set(Path().rglob("*"))
    result = run(line)
    assert (result.exit_code, result.stderr.count("\n"), message in result.stderr) == (1, 1, True), result.stderr
    assert set(Path().rglob("*")) == before


@pytest.mark.parametrize(
    "line",
    ["a b --step 2", "a --truth t.flo", "a --frames 3:3", "a --frames 0:5", "a --step 0", "a --picture-scale nan"],
)
def test_bad_options(run, line):
    assert run(line).exit_code == 2


def test_without_pyav_a_video_names_the_extra_and_a_folder_works(python, command):
    program = "import sys; sys.modules['av'] = None; from pycudaops.cli import main; main()"
    Path("v.mp4").touch()
    process = python("-c", program, *command, "v.mp4")
    assert (process.returncode, process.stderr.count("\n"), 'pip install ".[video]"' in process.stderr) == (3, 1, True)
    assert python("-c", program, *command, "clip", "--frames", "1:2").returncode == 0
