"""`pycudaops match --pairs`, in one process and on a Dask cluster."""

import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from pycudaops.cli import main
from pycudaops.core.drafts import draft_beside
from pycudaops.testing.cases.scenes import moved_pair
from tests.flow.clips import files
from tests.processes import started, wait_for

FRAMES = ["0.ppm", "1.ppm", "été 2.ppm"]


@pytest.fixture(autouse=True)
def _clip(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("clip").mkdir()
    scene = moved_pair(104, 64, (0, 0))[0]
    for i, name in enumerate(FRAMES):
        Image.fromarray(scene[:, 4 * i : 4 * i + 88]).save(f"clip/{name}")


@pytest.fixture
def arguments(gpu_name):
    return ["match", "--pairs", "clip/list", "--device", "gpu" if gpu_name else "cpu"]


@pytest.fixture
def run(arguments):
    def invoke(text, *options):
        if text is not None:
            Path("clip/list").write_bytes(text.encode() if isinstance(text, str) else text)
        return CliRunner().invoke(main, [*arguments, *options])

    return invoke


def outputs():
    return files("clip/out")


def long_list(count):
    return "".join(f"{FRAMES[i % 3]}\t{FRAMES[i // 3 % 3]}\tout/{i}.txt\n" for i in range(count))


def assert_long_list_is_whole(run, count):
    found = outputs()
    assert run(long_list(9), "--overwrite").exit_code == 0
    expected = outputs()
    assert found == {f"{i}.txt": expected[f"{i % 9}.txt"] for i in range(count)}


def test_outputs_are_a_single_pairs_and_are_kept(run, arguments):
    result = run("0.ppm\t1.ppm\tout/a.txt\n1.ppm\tété 2.ppm\tout/b.flo")
    assert (result.exit_code, result.stdout) == (0, "")
    assert result.stderr.startswith("2 matched in")
    for name, frames in (("a.txt", FRAMES[:2]), ("b.flo", FRAMES[1:])):
        CliRunner().invoke(main, ["match", *(f"clip/{frame}" for frame in frames), "-o", name, *arguments[-2:]])
        assert outputs()[name] == Path(name).read_bytes()
    assert "0 matched in 0.0 s, 2 already done, 0 failed." in run(None).stderr
    Path("clip/out/a.txt").write_text("mine")
    assert (run(None).exit_code, outputs()["a.txt"]) == (1, b"mine")
    assert "0 already done" in run(None, "--overwrite").stderr
    assert outputs()["a.txt"] == Path("a.txt").read_bytes()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1.ppm\t0.ppm\tout/a.txt", [], "from ../0.ppm and ../1.ppm, not ../1.ppm and ../0.ppm"),
        (None, ["--downscale", "4"], "without --downscale 4"),
        (None, ["--max-motion", "9"], "without --max-motion 9.0"),
    ],
)
def test_another_jobs_output_is_refused(run, text, options, message):
    run("0.ppm\t1.ppm\tout/a.txt")
    before, result = outputs(), run(text, *options)
    line = f"Error: {Path.cwd()}/clip/out/a.txt was made {message}. Give --overwrite to replace it"
    assert (result.exit_code, result.stderr.startswith(line), outputs()) == (1, True, before), result.stderr


def test_a_changed_image_and_a_dropped_line(run):
    run("0.ppm\t1.ppm\tout/a.txt\n0.ppm\tété 2.ppm\tout/b.txt")
    Path("clip/1.ppm").write_bytes(Path("clip/été 2.ppm").read_bytes())
    left, counts = run("0.ppm\t1.ppm\tout/a.txt", "--downscale", "2", "--max-scale", "1").stderr.splitlines()
    assert (left.endswith("not named by this one: clip/out/b.txt"), counts[:9]) == (True, "1 matched")
    assert outputs()["a.txt"] == outputs()["b.txt"]


def test_list_as_windows_and_spreadsheets_save_it(run):
    run("0.ppm\tété 2.ppm\tout/à b.txt\n1.ppm\t0.ppm\tout/c,d.txt\n")
    expected = outputs()
    for path in Path("clip/out").iterdir():
        path.unlink()
    text = '\ufeff0.ppm\tété 2.ppm \t out/à b.txt\r\n\r\n\t\t\r\n1.ppm\t0.ppm\t"out/c,d.txt"\t\r\n \r\n'
    assert run(text).exit_code == 0
    assert outputs() == expected != {}


GOOD = "0.ppm\t1.ppm\tout/a.txt\n\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD + "0.ppm 1.ppm b.txt", "line 3: it is '0.ppm 1.ppm b.txt', but must be A, B and OUTPUT"),
        (GOOD + "0.ppm\t\tb.txt", "line 3: it is"),
        (GOOD + "0.ppm\t1.ppm\tb.txt\tc.txt", "line 3: it is"),
        (GOOD + "0.ppm\t1.ppm\tb.csv", "line 3: .*b.csv must end in one of"),
        (GOOD + "1.ppm\t0.ppm\t../clip/out/./a.txt", "line 3: .*is also the output of line 1"),
        (GOOD + "1.ppm\t0.ppm\tx.png\nx.png\t0.ppm\tb.txt", "line 3: the output is .*x.png, an image of line 4"),
        (GOOD + "x" * 10**6, "line 3: it has more than"),
        ((GOOD + "é").encode("cp1252"), "is not UTF-8"),
        (GOOD.encode("utf-16"), "is not UTF-8"),
        (GOOD.encode("utf-16-le"), "is not UTF-8"),
        ("\n", "lists no pairs"),
        (None, "clip/list cannot be read"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_bad_list_is_refused_before_any_work(run, text, message):
    result = run(text)
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert re.search(message, result.stderr), result.stderr
    assert not Path("clip/out").exists()


@pytest.mark.parametrize(
    "words", [["a", "b", "--pairs", "x"], ["--pairs", "x", "-o", "m.txt"], ["a", "b", "--overwrite"], ["a"], []]
)
def test_options_that_do_not_go_together(words):
    result = CliRunner().invoke(main, ["match", *words])
    assert (result.exit_code, "--pairs" in result.stderr) == (2, True)


def check_bad_frames(run, *options):
    Path("clip/cut.ppm").write_bytes(Path("clip/0.ppm").read_bytes()[:999])
    Image.new("RGB", (88, 64)).save("clip/black.ppm")
    Image.new("RGB", (8, 8)).save("clip/tiny.ppm")
    pairs = [("0", "none"), ("cut", "1"), ("0", "1"), ("black", "0"), ("0", "black"), ("tiny", "0")]
    text = "".join(f"{a}.ppm\t{b}.ppm\tout/{line}.flo\n" for line, (a, b) in enumerate(pairs, 1))
    result = run(text + "0.ppm\t1.ppm\t0.ppm/7.txt", *options)
    assert (result.exit_code, sorted(outputs())) == (1, ["3.flo", "4.flo", "5.flo"]), result.stderr
    unknown = [np.mean(np.frombuffer(outputs()[f"{line}.flo"], "<f4")[3:] > 1e9) for line in (3, 4, 5)]
    assert unknown == [0, 1, 1]
    *warnings, first, second, sixth, seventh, summary = result.stderr.splitlines()
    blank = f"{Path.cwd()}/clip/black.ppm is blank, so there are no matches and the flow is unknown"
    assert sorted(warnings) == [f"Warning: line {line}: {blank}" for line in (4, 5)]
    assert first.startswith(f"Failed: line 1: {Path.cwd()}/clip/none.ppm cannot be read")
    assert ("cut short" in second, "at least 16 a side" in sixth, "cannot be written" in seventh) == (True,) * 3
    assert (summary.startswith("3 matched"), summary.endswith("4 failed.")) == (True, True)


def test_bad_frames_fail_only_their_own_pairs(run):
    check_bad_frames(run)


def test_missing_gpu_stops_the_list(run, gpu_name):
    result = run(long_list(3), "--device", "gpu")
    assert (result.exit_code, "3 left" in result.stderr) == ((0, False) if gpu_name else (3, True))


def written():
    return len(list(Path("clip/out").glob("*.txt")))


@pytest.fixture
def count(gpu_name):
    """Pairs enough to take a second or two."""
    return 900 if gpu_name else 63


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill -9"])
def test_second_run_finishes_the_rest(run, arguments, stop, count):
    Path("clip/list").write_text(long_list(count))
    with started("pycudaops", *arguments, stderr=subprocess.PIPE) as process:
        wait_for(lambda: written() >= 5)
        process.send_signal(stop)
        message = process.communicate(timeout=60)[1]
    if stop == signal.SIGINT:
        assert (process.returncode, message.count("\n"), "Run it again" in message) == (130, 1, True), message
    done = written()
    assert done < count
    with draft_beside(Path(f"clip/out/{count - 1}.txt")) as abandoned:
        pass
    Path(abandoned.name).write_text("1 2 3")
    assert f"{done} already done, 0 failed." in run(None).stderr
    assert_long_list_is_whole(run, count)


@pytest.mark.slow
def test_cluster_gives_one_processs_outputs_though_a_worker_is_killed(run, arguments, cluster, count):
    address, _, victim, _ = cluster
    Path("clip/list").write_text(long_list(count))
    with started("pycudaops", *arguments, "--scheduler", address, stderr=subprocess.PIPE) as process:
        wait_for(lambda: written() >= 10)
        victim.kill()
        assert written() < count
        message = process.communicate(timeout=120)[1]
    assert (process.returncode, message.startswith(f"{count} matched")) == (0, True), message
    assert_long_list_is_whole(run, count)


@pytest.mark.slow
def test_cluster_reports_bad_frames_and_a_lost_scheduler(run, arguments, cluster, count):
    address, scheduler, *_ = cluster
    check_bad_frames(run, "--scheduler", address)
    Path("clip/list").write_text(long_list(count))
    with started("pycudaops", *arguments, "--scheduler", address, stderr=subprocess.PIPE) as process:
        wait_for(lambda: written() >= 3)
        scheduler.kill()
        message = process.communicate(timeout=120)[1]
    assert (process.returncode, "the scheduler was lost" in message, "Traceback" in message) == (3, True, False), (
        message
    )


@pytest.mark.parametrize("address", ["carrier-pigeon://127.0.0.1:1", "127.0.0.1:port", ""])
def test_bad_scheduler_address(run, address):
    pytest.importorskip("distributed")
    result = run(GOOD, "--scheduler", address)
    assert (result.exit_code, "no Dask scheduler answers" in result.stderr) == (3, True), result.stderr


def test_missing_dask_names_the_extra(python):
    Path("clip/list").write_text(GOOD)
    program = "import sys; sys.modules['distributed'] = None; from pycudaops.cli import main; main()"
    process = python("-c", program, "match", "--pairs", "clip/list", "--scheduler", "127.0.0.1:1", cwd=Path.cwd())
    assert (process.returncode, 'pip install ".[cluster]"' in process.stderr) == (3, True)
