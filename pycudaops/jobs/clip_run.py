"""Plans a run of flow over a clip: its pairs, and which of their outputs are still to be made."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pycudaops.files.clips import open_clip
from pycudaops.files.frames import Frame
from pycudaops.files.patterns import Pattern
from pycudaops.files.records import Claim
from pycudaops.flow.method import REVISION
from pycudaops.jobs import devices, flow_outputs
from pycudaops.jobs.flow_job import FlowJob, FramePair, ProductFile
from pycudaops.jobs.flow_outputs import Wanted, is_film
from pycudaops.jobs.ledger import FRAME_RANGE, Audit, Ledger, Making


class ClipRun:
    """Making one refuses, with a one-line `ValueError`, all that can be refused before any work."""

    def __init__(
        self,
        job: FlowJob,
        source: Path,
        wanted: Wanted,
        first: int,
        last: int | None,
        *,
        step: int,
        overwrite: bool,
        on_cluster: bool,
    ) -> None:
        self._job, self._source, self._first, self._last, self._step = job, source, first, last, step
        self._stills = [each for each in wanted if not is_film(*each)]
        film_pattern = next((pattern for product, pattern in wanted if is_film(product, pattern)), None)
        film_path = flow_outputs.name_film(film_pattern, source) if film_pattern else None
        if film_path and on_cluster:
            raise ValueError(f"{film_path} is written in order by one process, so it cannot go with --scheduler")

        self._ledger = Ledger(overwrite, REVISION)
        self._ledger.stamp(source)  # Otherwise a video that grows while its frames are counted would seem whole.
        with devices.starting("cpu" if on_cluster else job.flow.device):
            self._clip = clip = open_clip(source, first, last, for_seeking=on_cluster)
        self._ledger.device = devices.expected(job.flow.device, on_cluster)
        self._video_name = source.stem if clip.frames[0].reader else None

        if len(chosen := clip.frames[first - 1 : last]) <= step:
            if last and last <= len(clip.frames):  # A video has not been counted much further than that.
                raise ValueError(f"--frames {first}:{last} and --step {step} leave no pair in {source}")
            raise ValueError(f"{source} has {len(clip.frames)} frames, among which --frames and --step leave no pair")
        listed = flow_outputs.name_outputs(list(zip(chosen, chosen[step:], strict=False)), self._stills, is_clip=True)
        paths = [*filter(None, [film_path]), *(each.path for pair in listed for each in pair.outputs)]
        flow_outputs.refuse_clashes(paths, inputs={frame.path for frame in clip.frames}, folder=source)

        self.kept_cuts = set[int]()
        self._film = self._enter_film(film_path, chosen) if film_path else None
        makings = [self._making(product, pattern) for product, pattern in self._stills]
        entered = (self._enter_pair(pair, makings) for pair in listed)
        pairs = [pair for pair in entered if pair.outputs or pair.fault or self._film or not wanted]
        to_make = [*filter(None, [self._film]), *(each for pair in pairs for each in pair.outputs)]
        flow_outputs.make_room(each.path for each in to_make)
        self.pairs = [pair.absolute() for pair in pairs] if on_cluster else pairs
        self.kept_count = len(listed) - len(pairs)

    def _making(self, product: str, pattern: Pattern) -> Making:
        options = [*self._job.options_of(product), f"--step {self._step}"]
        if "b" in pattern.placeholders and "a" not in pattern.placeholders:
            options.append("{b} in its name")  # With {a}, the same name is another pair's.
        return Making((self._source,), tuple(options), named_by=pattern.file_name(self._video_name))

    def _digest(self, frames: Collection[Frame]) -> str:
        """An image is known by its file alone, so it stays the same frame when others are added before it."""
        if self._clip.is_playlist:
            return ""
        return self._ledger.digest((frame.path, frame.number if frame.reader else 0) for frame in frames)

    def _enter_film(self, path: Path, chosen: Collection[Frame]) -> ProductFile | None:
        """Return None if the film is kept."""
        options = (*self._job.options_of("picture"), f"--step {self._step}")
        if (self._first, self._last) != (1, None):
            options += (f"{FRAME_RANGE} {self._first}:{self._last or ''}",)
        verdict = self._ledger.enter(path, Making((self._source,), options, named_by=path.name), self._digest(chosen))
        if isinstance(verdict, Claim):
            return ProductFile("picture", path, verdict)
        self.kept_cuts |= {self._first + offset for offset in verdict.cuts}
        return None

    def _enter_pair(self, pair: FramePair, makings: list[Making]) -> FramePair:
        """Return the pair with only the outputs that are to be made."""
        frames, to_make = self._digest([pair.a, pair.b]), []
        for (product, path, _), making in zip(pair.outputs, makings, strict=True):
            if isinstance(verdict := self._ledger.enter(path, making, frames), Claim):
                to_make.append(ProductFile(product, path, verdict))
            elif verdict.cuts:
                self.kept_cuts.add(pair.number)
        return FramePair(pair.a, pair.b, to_make, self._clip.fault_of_pair(pair.a, pair.b))

    @contextmanager
    def filming(self, cuts: Collection[int], has_failed: Callable[[], bool]) -> Iterator[Callable[[Any], None] | None]:
        """Give what adds a picture to the film, or None if none is to be made. The arguments are read at the end."""
        if not (self._film and (claim := self._film.claim)):
            yield None
            return
        from pycudaops.files.film import recording

        def final_claim() -> Claim:
            made = claim.fulfilled(self._ledger.device, cuts=sorted(number - self._first for number in cuts))
            return made._replace(entry=made.entry._replace(frames="")) if has_failed() else made

        with recording(self._film.path, self._clip.rate, self._clip.pixel_aspect, final_claim) as add_picture:
            yield add_picture

    def close(self) -> Audit:
        folders = [folder for _, pattern in self._stills for folder in pattern.existing_folders(self._video_name)]
        return self._ledger.close(folders, chooses_frames=(self._first, self._last) != (1, None))
