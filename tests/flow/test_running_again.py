"""After a run that ends with status 0, every output holds what a fresh run would have written."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import skimage.data
from PIL import Image

import pycudaops
from pycudaops.core import drafts
from pycudaops.files import records
from pycudaops.jobs import clip_run, ledger
from pycudaops.jobs.flow_job import FlowJob
from tests.flow.clips import files, in_decoding_order, pan, played, remux, save_folder, save_video
from tests.processes import started, wait_for

LINE = "clip -o out/{a}.flo"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_folder("clip", pan(3))


@pytest.fixture
def fresh(run):
    """Gives the files that a line writes into an empty folder."""

    def outputs(line):
        shutil.rmtree("fresh", ignore_errors=True)
        assert run(line.replace("out/", "fresh/")).exit_code == 0
        return files("fresh")

    return outputs


def counts(result):
    """Return the status, and the pairs that were computed and kept."""
    words = result.stderr.splitlines()[-1].split()
    return result.exit_code, int(words[0]), int(words[5])


def assert_refused(run, line, message):
    before, result = files(), run(line)
    assert result.stderr == f"Error: {message}. Give --overwrite to replace it, or name another output\n"
    assert (result.exit_code, files()) == (1, before)


def test_only_missing_outputs_are_written(run):
    line = f"{LINE} --valid out/{{a}}.pgm"
    assert counts(run(line)) == (0, 2, 0)
    expected, stamp = files(), records.stamp_of("out/2.flo")
    Path("out/2.pgm").unlink()
    assert (counts(run(line)), files(), records.stamp_of("out/2.flo")) == ((0, 1, 1), expected, stamp)
    assert (counts(run(line, "--overwrite")), files()) == ((0, 2, 0), expected)


def test_another_source_is_refused(run, fresh):
    for folder, frames in (("cam1", pan(2)), ("cam2", pan(2)[::-1])):
        Path(folder).mkdir()
        save_video(f"{folder}/clip.mp4", frames)
    run("cam1/clip.mp4 -o out/{name}_{a}.flo")
    line = "cam2/clip.mp4 -o out/{name}_{a}.flo"
    assert_refused(run, line, "out/clip_1.flo was made from ../cam1/clip.mp4, not ../cam2/clip.mp4")
    assert (run(line, "--overwrite").exit_code, files()) == (0, fresh(line))


@pytest.mark.parametrize(
    ("line", "difference"),
    [
        (f"{LINE} --step 2", "with --step 1, not --step 2"),
        (f"{LINE} --quality best", "with --quality fast, not --quality best"),
        (f"{LINE} --no-cuts", "without --no-cuts"),
        (f"{LINE} --max-scale 2 --max-rotation 90", "without --max-scale 2.0 --max-rotation 90.0"),
        ("clip --backward out/{a}.flo", "with flow -o, not flow --backward"),
        ("clip --picture out/{a}.png --picture-scale 3", "without --picture-scale 3.0"),
    ],
)
def test_other_options_are_refused(run, line, difference):
    run(f"{LINE} --picture out/{{a}}.png --frames :2")
    assert_refused(run, line, f"out/1.{'png' if 'png' in line else 'flo'} was made {difference}")


def test_the_same_names_for_other_pairs_are_refused(run):
    run(LINE)
    assert_refused(run, "clip -o out/{b}.flo", "out/2.flo was made without {b} in its name")


def test_the_other_device_is_refused(run, command):
    run(LINE)
    used, other = command[-1], {"cpu": "gpu", "gpu": "cpu"}[command[-1]]
    assert_refused(
        run, f"{LINE} --device {other}", f"out/1.flo was made on the {used.upper()}, not the {other.upper()}"
    )


def test_options_that_change_no_content_keep_the_outputs(run):
    run(f"{LINE} --frames 2:")
    result = run("./clip/../clip -o out/{a:d}.flo --picture-scale 3 --step 1 --device auto")
    assert counts(result) == (0, 1, 1)
    assert run(f"{LINE} --frames 2:").stderr.count("\n") == 1


@pytest.mark.parametrize("change", ["edited", "emptied", "swapped", "two images", "no record"])
def test_an_output_with_no_record_is_refused(run, change):
    run(LINE)
    {
        "edited": lambda: Path("out/1.flo").write_bytes(files()["1.flo"][::-1]),
        "emptied": lambda: Path("out/1.flo").write_bytes(b""),
        "swapped": lambda: shutil.copy2("out/2.flo", "out/1.flo"),
        "two images": lambda: run("clip/3.png clip/1.png -o out/1.flo"),
        "no record": Path("out", records.NAME).unlink,
    }[change]()
    assert_refused(run, LINE, "out/1.flo exists, with no record of what it was made from")


def test_a_films_frames_are_an_option(run):
    run("clip --picture out/film.mp4 --frames 1:2")
    assert_refused(run, "clip --picture out/film.mp4", "out/film.mp4 was made with --frames 1:2")
    assert counts(run("clip --picture out/film.mp4 --frames 1:3 --overwrite")) == (0, 2, 0)
    assert counts(run("clip --picture out/film.mp4")) == (0, 0, 2)


def test_a_repaired_frame_gives_a_new_film(run, fresh):
    line, whole = f"{LINE} --picture out/film.mp4", Path("clip/3.png").read_bytes()
    Path("clip/3.png").write_bytes(whole[:99])
    assert run(line).exit_code == run(line).exit_code == 1
    Path("clip/3.png").write_bytes(whole)
    assert (run(line).exit_code, files()) == (0, fresh(line))


def test_a_film_with_a_failed_pair_is_made_again(run, fresh, monkeypatch):
    compute = FlowJob.compute

    def short_of_memory(job, pair, frames):
        if pair.number == 2:
            raise MemoryError
        return compute(job, pair, frames)

    with monkeypatch.context() as patch:
        patch.setattr(FlowJob, "compute", short_of_memory)
        assert run(line := "clip --picture out/film.mp4").exit_code == 1
    assert (counts(run(line)), files()) == ((0, 2, 0), fresh(line))


def test_a_deleted_frame(run, fresh):
    line = f"{LINE} -o out/of_{{name}}.flo"
    run(line)
    Path("clip/1.png").unlink()
    stamp, result = records.stamp_of("out/of_2.flo"), run(line)
    assert result.stderr.startswith("Left from earlier runs, and not named by this one: out/2.flo, out/of_1.flo\n")
    assert (fresh(line).items() < files().items(), records.stamp_of("out/of_2.flo")) == (True, stamp)


def test_a_replaced_video_or_a_new_release_or_method_is_computed_again(run, fresh, monkeypatch):
    line = f"{save_video('v.mp4', pan(2))} -o out/{{a}}.flo"
    run(line)
    save_video("v.mp4", pan(2)[::-1])
    assert (counts(run(line)), files()) == ((0, 1, 0), fresh(line))
    monkeypatch.setattr(pycudaops, "__version__", "99.0")
    assert counts(run(line)) == (0, 1, 0)
    monkeypatch.setattr(clip_run, "REVISION", 99)
    assert counts(run(line)) == (0, 1, 0)


def test_a_playlist_is_never_taken_as_unchanged(run, fresh):
    Path("list.ffconcat").write_text("ffconcat version 1.0\nfile v.mp4\n")
    for frames in (pan(2), pan(2)[::-1]):
        save_video("v.mp4", frames)
        assert run(line := "list.ffconcat -o out/{a}.flo").exit_code == 0
    assert files() == fresh(line)


@pytest.mark.parametrize(("pattern", "left"), [("out/{a}.flo", "out/2.flo"), ("out/{a}/f.flo", "out/2/f.flo")])
@pytest.mark.parametrize("then", ["clip --step 2", "short"])
def test_outputs_that_are_no_longer_named_are_reported(run, pattern, left, then):
    save_folder("short", pan(2))
    run(f"clip -o {pattern}")
    result = run(f"{then} -o {pattern} --overwrite")
    assert (result.exit_code, Path(left).exists()) == (0, True)
    assert result.stderr.startswith(f"Left from earlier runs, and not named by this one: {left}\n")


def test_videos_may_share_a_folder(run):
    for name in ("a.mp4", "b.mp4"):
        result = run(f"{save_video(name, pan(2))} -o out/{{name}}_{{a}}.flo")
        assert (result.exit_code, result.stderr.count("\n")) == (0, 1)


@pytest.mark.parametrize("output", ["-o out/{a}.flo", "--picture out/film.mp4"])
def test_the_cuts_of_kept_pairs_are_listed(run, output):
    Image.fromarray(skimage.data.coffee()[100:148, 300:364]).save("clip/4.png")
    run(line := f"clip --frames 2: {output}")
    result = run(line)
    assert (counts(result), result.stderr.splitlines()[0]) == ((0, 0, 2), "Cut: frames 3 and 4")


def test_a_data_set_can_be_moved_whole(run):
    line = "{0}/clip -o {0}/clip/{{a}}.flo -o {0}/out/{{a}}.npy"
    run(line.format("."))
    for folder in ("clip", "out"):
        shutil.copytree(folder, f"else/where/{folder}")
    assert counts(run(line.format("else/where"))) == (0, 0, 2)


def test_a_record_of_version_1_is_read(run, command, monkeypatch):
    """Users have stored this. The last line was torn by a crash."""
    monkeypatch.setattr(pycudaops, "__version__", "0.3.0")
    monkeypatch.setattr(clip_run, "REVISION", 0)
    Path("out").mkdir()
    for name in ("clip/1.png", "clip/2.png", "clip/3.png", "out/1.flo", "out/2.flo"):
        Path(name).write_text("12345")
        os.utime(name, ns=(0, 1_700_000_000_123_456_789))
    recipe = f'[["../clip"],["flow -o","--quality fast","--step 1"],"{command[-1]}","{{a}}.flo"]'
    Path("out/.pycudaops-record-1").write_text(
        f'\n["1.flo",5,1700000000123456789]\t{recipe}\t["a330d9269d535c94",[]]'
        f'\n["2.flo",5,1700000000123456789]\t{recipe}\t["8254f24fd46ef444",[0]]'
        f'\n["3.flo",5,17000'
    )
    result = run(LINE)
    assert (counts(result), result.stderr.splitlines()[0]) == ((0, 0, 2), "Cut: frames 2 and 3")


def test_a_torn_record_never_passes_an_output_off_as_current(run):
    run(LINE)
    whole = (record := Path("out", records.NAME)).read_bytes()
    for length in range(0, len(whole), 7):
        record.write_bytes(whole[:length])
        assert "with no record" in run(LINE).stderr
    assert counts(run(LINE, "--overwrite")) == (0, 2, 0)
    assert counts(run(LINE)) == (0, 0, 2)


def test_the_record_does_not_grow_for_ever(run):
    for _ in range(7):
        run(f"{LINE} --frames :2 --overwrite")
    assert len(Path("out", records.NAME).read_text().split("\n")) < 5
    assert counts(run(LINE)) == (0, 1, 1)


@pytest.mark.parametrize("dies_before", ["the line", "the rename"])
def test_dying_while_an_output_is_replaced(run, fresh, monkeypatch, dies_before):
    def die(*arguments):
        raise KeyboardInterrupt

    run(LINE)
    Image.fromarray(pan(9)[8]).save("clip/3.png")
    with monkeypatch.context() as patch:
        patch.setattr(*(records, "_locked") if dies_before == "the line" else (drafts, "publish"), die)
        assert run(LINE).exit_code == 130
    assert (counts(run(LINE)), files()) == ((0, 1, 1), fresh(LINE))


@pytest.fixture
def meanwhile(monkeypatch):
    """Makes something happen once, after a run has looked at its outputs and before it writes any."""

    def arrange(action):
        read = FlowJob.read

        def read_late(*arguments):
            monkeypatch.setattr(FlowJob, "read", read)
            action()
            return read(*arguments)

        monkeypatch.setattr(FlowJob, "read", read_late)

    return arrange


def test_another_job_that_gets_there_first_keeps_its_outputs(run, fresh, meanwhile):
    meanwhile(lambda: run(f"{LINE} --step 2"))
    result = run(LINE)
    assert (result.exit_code, "out/1.flo has been written by another job" in result.stderr) == (1, True)
    assert files()["1.flo"] == fresh(f"{LINE} --step 2")["1.flo"]


@pytest.mark.parametrize("path", ["out/1.flo", "clip/1.png"])
def test_a_change_during_the_run_is_a_failure(run, meanwhile, path):
    run(f"{LINE} --frames :2")
    meanwhile(lambda: Path(path).write_text("mine"))
    result = run(LINE)
    assert (result.exit_code, result.stderr.startswith(f"Failed: something else changed {path} ")) == (1, True)


@pytest.fixture
def long_video(gpu_name):
    """Frames enough to take a second or two. Its times are in decoding order."""
    avi = save_video("long.avi", pan(20) * (40 if gpu_name else 1))
    return remux(avi, "long.mp4", in_decoding_order)


def written():
    return len(list(Path("out").glob("*.flo")))


@pytest.mark.slow
def test_a_second_run_finishes_the_rest(run, fresh, command, long_video):
    line = f"{long_video} -o out/{{a}}.flo --picture out/film.mp4"
    for stop in (signal.SIGINT, signal.SIGKILL):
        with started("pycudaops", *command, *line.split(), stderr=subprocess.PIPE) as process:
            wait_for(lambda enough=written() + 2: written() >= enough)  # noqa: B008
            process.send_signal(stop)
            message = process.communicate(timeout=60)[1]
        if stop == signal.SIGINT:
            assert (process.returncode, message.count("\n"), "Run it again" in message) == (130, 1, True), message
        assert not Path("out/film.mp4").exists()
    assert "was made with --step 1, not --step 2" in run(line, "--step", "2").stderr
    assert (run(line).exit_code, files()) == (0, fresh(line))


def test_ctrl_c_in_a_destructor_stops_the_run(run, monkeypatch):
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def compute_and_drop(*arguments):
        Interrupted()
        return compute(*arguments)

    compute = FlowJob.compute
    monkeypatch.setattr(FlowJob, "compute", compute_and_drop)
    result = run(LINE)
    assert (result.exit_code, result.stderr.count("\n"), "Run it again" in result.stderr) == (130, 1, True)


def test_outputs_that_the_same_job_writes_after_the_record_was_read_are_known(run, command, python, monkeypatch):
    """The record is read twice: to choose the work, and to check it."""
    read = ledger._read

    def read_and_be_overtaken(folder):
        record = read(folder)
        assert python("-m", "pycudaops", *command, *LINE.split(), "--overwrite").returncode == 0
        return record

    run(LINE)
    monkeypatch.setattr(ledger, "_read", read_and_be_overtaken)
    result = run(LINE)
    assert (result.exit_code, len(result.stderr.splitlines())) == (0, 1), result.stderr
    assert counts(result) == (0, 0, 2)


@pytest.mark.slow
@pytest.mark.parametrize("other_step", [1, 2])
def test_two_runs_at_once(run, fresh, command, long_video, other_step):
    lines = [f"{long_video} -o out/{{a}}.flo --step {step}" for step in (1, other_step)]
    with (
        started("pycudaops", *command, *lines[0].split()) as one,
        started("pycudaops", *command, *lines[1].split()) as two,
    ):
        statuses = [process.wait(timeout=120) for process in (one, two)]
    # Two jobs cannot both have their outputs, and one that says it has must be right.
    assert statuses == [0, 0] if other_step == 1 else 1 in statuses
    for line in {line for line, status in zip(lines, statuses, strict=True) if status == 0}:
        assert fresh(line).items() <= files().items()
        assert counts(run(line))[:2] == (0, 0)


@pytest.mark.slow
def test_a_cluster_gives_one_processs_files_and_its_record(run, fresh, cluster, long_video):
    line = f"{long_video} -o out/{{a}}.flo --picture out/{{a}}.png --step 2"
    run(line, "--frames", "5:8")
    pairs, result = len(played(long_video)) - 2, run(line, "--scheduler", cluster[0])
    assert (counts(result), files()) == ((0, pairs - 2, 2), fresh(line))
    assert counts(run(line)) == counts(run(line, "--scheduler", cluster[0], "--device", "auto")) == (0, 0, pairs)
