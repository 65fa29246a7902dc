"""Outputs are never lost or spoiled, whatever the shell does with the streams."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image

from pycudaops.cli import main
from pycudaops.core import drafts
from pycudaops.files import outputs
from pycudaops.testing.cases.scenes import moved_pair


@pytest.fixture(autouse=True)
def _pair(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(request.config.rootpath), *sys.path]))
    for name, image in zip("ab", moved_pair(88, 64, (6, 4)), strict=True):
        Image.fromarray(image).save(f"{name}.png")


def run(*arguments):
    return CliRunner().invoke(main, arguments, color=True)


def shell(line):
    program = 'pycudaops() { "$0" -m pycudaops "$@"; }\n' + line
    return subprocess.run(["bash", "-c", program, sys.executable], capture_output=True, text=True, timeout=120)


@pytest.fixture
def text():
    return run("match", "a.png", "b.png").stdout


def test_a_run_that_ends_leaves_another_runs_draft_alone(monkeypatch, text):
    Path("list").write_text("a.png\tb.png\tm.txt\n")
    sync = os.fsync

    def second_run_meanwhile(file):
        monkeypatch.setattr(os, "fsync", sync)
        assert shell("pycudaops match --pairs list").returncode == 0

    monkeypatch.setattr(os, "fsync", second_run_meanwhile)
    assert run("match", "--pairs", "list").exit_code == 0
    assert (Path("m.txt").read_text(), list(Path().glob("*.partial"))) == (text, [])


def test_a_draft_that_is_removed_before_its_lock_is_made_again(monkeypatch):
    lock = drafts.fcntl.flock

    def cleaned_first(file, operation):
        monkeypatch.setattr(drafts.fcntl, "flock", lock)
        drafts.remove_abandoned(os.getcwd(), names=["m.txt"])
        assert not os.path.exists(file.name)
        lock(file, operation)

    monkeypatch.setattr(drafts.fcntl, "flock", cleaned_first)
    outputs.write({Path("m.txt"): b"whole"})
    assert Path("m.txt").read_text() == "whole"


def test_a_list_is_not_its_own_output():
    Path("list.txt").write_text(line := "a.png\tb.png\tlist.txt\n")
    Path("link").symlink_to("list.txt")
    for name in ("list.txt", "link"):
        result = run("match", "--pairs", name, "--overwrite")
        assert (result.exit_code, "line 1: the output is this list" in result.stderr) == (1, True)
    assert "the output is this list" in shell("pycudaops match --pairs - --overwrite < list.txt").stderr
    assert Path("list.txt").read_text() == line


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "pycudaops match a.png b.png --device cpu > /dev/full",
        "pycudaops match a.png b.png --device cpu >&-",
        "ulimit -f 1; PYTHONUNBUFFERED=1 pycudaops match a.png b.png --device cpu > m.txt",
        "ulimit -f 1; PYTHONUNBUFFERED= pycudaops match a.png b.png --device cpu > m.txt",
        "pycudaops info > /dev/full",
    ],
)
def test_standard_output_that_fails_gets_one_line(line):
    process = shell(line)
    assert (process.returncode, process.stderr.count("\n")) == (1, 1), process.stderr
    assert "standard output cannot be written" in process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("out", ["/dev/fd/1 >> log", "- >> log", "/proc/self/fd/5 5>> log", "link >> log"])
def test_a_stream_is_written_to_and_not_replaced(out, text):
    Path("log").write_text("before\n")
    Path("link").symlink_to("/dev/stdout")
    assert shell(f"pycudaops deepmatching a.png b.png -out {out}").returncode == 0
    assert (Path("log").read_text(), Path("-").exists()) == ("before\n" + text, False)


@pytest.mark.slow
def test_with_no_standard_error_the_output_is_only_matches(text):
    process = shell("pycudaops match a.png b.png --max-rotation 10 2>&-; pycudaops match a.png 2>&-")
    assert (process.returncode, process.stdout) == (2, text)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_an_output_keeps_its_mode(mode, text):
    (path := Path("m.txt")).touch()
    path.chmod(mode)
    assert run("match", "a.png", "b.png", "-o", "m.txt").exit_code == 0
    assert (stat.S_IMODE(path.stat().st_mode), path.read_text()) == (mode, text)


def test_a_read_only_output_is_refused():
    (path := Path("m.txt")).write_text("mine")
    path.chmod(0o444)
    result = run("match", "a.png", "b.png", "-o", "m.txt")
    assert (result.exit_code, "m.txt is read-only" in result.stderr, path.read_text()) == (1, True, "mine")


def test_escapes_in_names_are_shown_as_text():
    name, blank = "\x1b]0;title\x07\x9b2J.png", "\x1b[31mblank.png"
    Image.new("L", (32, 32)).save(blank)
    Path("list").write_text(f"{name}\tb.png\t1.txt\n{blank}\tb.png\t2.txt\n")
    for arguments in ([name, "b.png"], [blank, "b.png"], ["a.png", "b.png", name], ["--pairs", "list"]):
        message = run("match", *arguments).stderr
        assert ("\\x1b" in message, message.replace("\n", "").isprintable()) == (True, True), message


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", ["cat in/list | {} /dev/stdin", "{} /dev/stdin < in/list", "{} <(cat in/list)", "{} - < in/list"]
)
def test_a_list_from_a_stream_is_relative_to_the_working_folder(line, text):
    Path("in").mkdir()
    Path("in/list").write_text("a.png\tb.png\tout/m.txt\n")
    assert shell(line.format("pycudaops match --pairs")).returncode == 0
    assert Path("out/m.txt").read_text() == text


def test_home_and_backslashes_in_a_list(monkeypatch, text):
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    Path("list").write_text("a.png\tb.png\t~/out/1.txt\na.png\tb.png\tflow\\1.txt\n")
    result = run("match", "--pairs", "list")
    assert (result.exit_code, "Warning: list, line 2: a backslash" in result.stderr) == (0, True)
    assert (Path("home/out/1.txt").read_text(), Path("~").exists()) == (text, False)
