"""`pycudaops flow`: dense flow for two images, or for each pair of frames in a video or a folder."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pycudaops.cli.batches import Tally, interruptible
from pycudaops.cli.common import PATH, as_options, matching_files, progress_bar, say, search_options, warn

if TYPE_CHECKING:
    from pycudaops.jobs.flow_job import FlowJob
    from pycudaops.jobs.flow_outputs import Wanted

_RUNS, _SHORTEST_RUN, _LONGEST_RUN = 32, 4, 256  # Short runs share out evenly, but each decodes from a keyframe.

_Range = tuple[int, int | None]


def _frame_range(text: str) -> _Range:
    if not (ends := re.fullmatch(r"\s*(\d{0,12})\s*:\s*(\d{0,12})\s*", text)):
        raise ValueError(f"{text!r} must be FROM:TO, of which either may be left out")
    first, last = int(ends[1] or 1), int(ends[2]) if ends[2] else None
    if first < 1 or (last is not None and last <= first):
        raise ValueError(f"{text!r} must hold at least two frames, which count from 1")
    return first, last


def _scale(text: str) -> float:
    if not 1e-9 <= (pixels := float(text)) <= 1e9:
        raise ValueError(f"{text!r} must be a number of pixels above 0")
    return pixels


def _flow_of_pair(job: "FlowJob", a: Path, b: Path, wanted: "Wanted", truth_path: Path | None) -> None:
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np

    from pycudaops.files.flow_formats import read_flow
    from pycudaops.files.frames import Frame
    from pycudaops.images.accuracy import flow_scores
    from pycudaops.jobs import flow_outputs

    (pair,) = flow_outputs.name_outputs([(Frame(1, a), Frame(2, b))], wanted, is_clip=False)
    paths = [each.path for each in pair.outputs]
    flow_outputs.refuse_clashes(paths, inputs=[a, b, *filter(None, [truth_path])])
    with ThreadPoolExecutor() as pool:
        frames = next(job.read([pair], pool))()
    if (truth := read_flow(truth_path) if truth_path else None) is not None:
        if truth.shape[:2] != frames[0].pixels.shape[1:3]:
            raise ValueError(f"{truth_path} is {truth.shape[1]} x {truth.shape[0]}, but must have the size of {a}")
        if np.isnan(truth).all():
            raise ValueError(f"{truth_path} has no pixel whose flow is known")
    flow_outputs.make_room(paths)

    products = job.compute(pair, frames, also=["forward", "forward_valid"])()
    if job.write(pair, fetch=lambda: products).is_cut:
        warn("this is a cut: the images are unrelated, so the flow is unknown and nothing is valid. See --no-cuts")
    if truth is not None:
        say(
            "mean error {:.3f} px, {:.3f} within 1 px, {:.3f} within 3 px".format(
                *flow_scores(products["forward"], truth)
            )
        )
    elif not paths:
        motion, valid = np.linalg.norm(products["forward"], axis=2).mean(), products["forward_valid"].mean()
        say(f"mean motion {motion:.3f} px, {valid:.3f} valid. Name a file with -o to keep the flow")


@interruptible()
def _flow_of_clip(
    job: "FlowJob", source: Path, wanted: "Wanted", frames: _Range, step: int, overwrite: bool, scheduler: str | None
) -> None:
    from dataclasses import replace

    from pycudaops.jobs.clip_run import ClipRun

    def label(first: int, last: int) -> str:
        return f"frames {first} and {first + step}" if first == last else f"frames {first} to {last + step}"

    with progress_bar() as progress:
        progress.add_task("Counting frames", total=None)
        run = ClipRun(job, source, wanted, *frames, step=step, overwrite=overwrite, on_cluster=scheduler is not None)
    tally = Tally("computed", label, merges_failures=True)
    tally.cuts |= run.kept_cuts
    run_length = min(max(len(run.pairs) // _RUNS, _SHORTEST_RUN), _LONGEST_RUN)
    with tally.summarised(len(run.pairs), skipped=run.kept_count):
        with run.filming(cuts=tally.cuts, has_failed=lambda: tally.has_failures) as add_picture:
            job = replace(job, is_filmed=add_picture is not None)
            tally.follow(job, run.pairs, scheduler, "Flow", run_length, add_picture)
        tally.audit = run.close()


@click.command()
@click.argument("a", type=PATH, metavar="A|VIDEO|FOLDER")
@click.argument("b", type=PATH, required=False)
@click.option(
    "-o", "--output", "forward", multiple=True, metavar="PATTERN", help="The flow: .flo, KITTI's .png, .pfm or .npy."
)
@click.option("--backward", multiple=True, metavar="PATTERN", help="The flow from the second frame to the first.")
@click.option(
    "--valid", "forward_valid", multiple=True, metavar="PATTERN", help="255 where the flow is reliable: .png or .pgm."
)
@click.option("--backward-valid", multiple=True, metavar="PATTERN", help="The same for the backward flow.")
@click.option(
    "--picture", metavar="PATTERN|VIDEO", help="The flow in colours: .png, .jpg, .ppm, or one .mp4 of a clip."
)
@click.option("--picture-scale", type=_scale, metavar="PX", help="The motion that has full colour.")
@click.option(
    "--warped", multiple=True, metavar="PATTERN", help="The second frame warped onto the first: .png, .jpg or .ppm."
)
@click.option("--truth", type=PATH, metavar="FILE", help="With two images, print the error against this flow file.")
@click.option(
    "--step", type=click.IntRange(min=1), metavar="N", help="Pair each frame with the Nth after it.  [default: 1]"
)
@click.option(
    "--frames", type=_frame_range, metavar="FROM:TO", help="Use these frames, counted from 1, with both ends."
)
@click.option("--overwrite", is_flag=True, help="In a clip, replace every output, whatever it was made from.")
@click.option("--scheduler", metavar="ADDRESS", help="Run a clip on the workers of this Dask scheduler.")
@click.option("--quality", type=click.Choice(["best", "fast"]), default="best", show_default=True)
@search_options
@click.option("--no-cuts", is_flag=True, help="Give flow between unrelated frames too, in place of unknown.")
@click.option("--device", type=click.Choice(["auto", "gpu", "cpu"]), default="auto", show_default=True)
def flow(
    a: Path,
    b: Path | None,
    picture: str | None,
    picture_scale: float | None,
    truth: Path | None,
    step: int | None,
    frames: _Range | None,
    overwrite: bool,
    scheduler: str | None,
    quality: str,
    max_scale: float,
    max_rotation: float,
    no_cuts: bool,
    device: str,
    **products: Any,
) -> None:
    """Find the optical flow from image A to image B, or between the frames of a VIDEO or a FOLDER.

    A PATTERN may hold {a} and {b}, the frames' numbers, with a format as in {a:06d}, and {name}, the stem of the first
    frame's file or of the video. -o may be repeated.

    For two images, an output that exists is replaced, as cp does. A clip's outputs are kept if they are up to date, and
    another job's are replaced only with --overwrite.

    Exits 1 on a bad file or name, a job too large for the memory or a pair that failed, 2 on a bad option, and 3 if the
    GPU, the scheduler or PyAV cannot be used.
    """
    if b is None and truth:
        raise click.UsageError("--truth needs two images, A and B.")
    if b is not None and (step or frames or scheduler is not None):
        raise click.UsageError("--step, --frames and --scheduler need a video or a folder, in place of A and B.")
    with matching_files():
        from pycudaops.files.patterns import Pattern
        from pycudaops.flow import Flow
        from pycudaops.jobs.flow_job import FlowJob

        products["picture"] = [] if picture is None else [picture]
        wanted = [(product, Pattern(text)) for product, texts in products.items() for text in texts]
        with as_options("Flow"):
            estimator = Flow(
                quality=quality, max_scale=max_scale, max_rotation=max_rotation, detect_cuts=not no_cuts, device=device
            )
        job = FlowJob(estimator, picture_scale, is_clip=b is None)
        if b is None:
            _flow_of_clip(job, a, wanted, frames or (1, None), step or 1, overwrite, scheduler)
        else:
            _flow_of_pair(job, a, b, wanted, truth)
