"""nvcc compiles every kernel, in every element type, for each architecture, with warnings as errors."""

import re
import subprocess
from dataclasses import dataclass, field

import pytest

from pycudaops.core.plan import KERNEL_FOLDER, Source
from pycudaops.runtime import compiler, toolkit
from pycudaops.testing.compare import generator_for
from pycudaops.testing.declarations import all_declarations
from pycudaops.testing.emulator import LIMITS, Emulator


@dataclass(frozen=True)
class Recorder(Emulator):
    plans: list = field(default_factory=list, compare=False)
    name: object = field(default_factory=object)  # Layers keep what they bound for an equal runner.

    def bind(self, plan, pool=None):
        self.plans.append(plan)
        return super().bind(plan) if plan.launches[0].kernel == "find_stray" else None  # The host reads its result.


def plans_for(cases, limits=LIMITS):
    recorder = Recorder(limits=limits)
    for case in cases:
        case.results([recorder.upload(data) for data in case.inputs(generator_for(case))])
    return recorder.plans


LAUNCHES = [
    launch for found in all_declarations().values() for plan in plans_for(found.cases()) for launch in plan.launches
]


def variety(launch):
    defines = dict(launch.source.defines)
    return (
        launch.kernel,
        defines.get("BACKWARD"),
        defines.get("ELEMENT") or defines.get("OUT_ELEMENT") or defines.get("RAW"),
    )


SOURCES = sorted({*{variety(launch): launch.source for launch in LAUNCHES}.values(), Source.of("benchmark.cu", {})})


@pytest.mark.parametrize("kilobytes", [64, 99])
def test_plans_fit_cards_with_less_shared_memory(kilobytes):
    for found in all_declarations().values():
        for plan in plans_for(found.cases(), LIMITS._replace(shared_bytes=kilobytes * 1024)):
            assert max(launch.shared_bytes for launch in plan.launches) <= kilobytes * 1024, plan


def test_declared_cases_reach_every_kernel():
    texts = [path.read_text() for path in KERNEL_FOLDER.glob("*.cu") if path.name != "benchmark.cu"]
    kernels = {name for text in texts for name in re.findall(r"__global__ void (?:__\w+__\(.*\s)?(\w+)", text)}
    assert kernels == {launch.kernel for launch in LAUNCHES}


@pytest.mark.parametrize("source", SOURCES, ids=[f"{source.path.stem}-{i}" for i, source in enumerate(SOURCES)])
def test_compiles_without_warnings(source, tmp_path):
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in (75, 80, 90, 100)]
    options = [*compiler.OPTIONS, *source.options, *targets, "--fatbin", "-Werror=all-warnings"]
    process = subprocess.run(
        [toolkit.find_nvcc(), *options, source.path, "-o", tmp_path / "out"], capture_output=True, text=True
    )
    assert (process.returncode, process.stdout + process.stderr) == (0, ""), source
