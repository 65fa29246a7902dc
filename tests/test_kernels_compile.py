"""nvcc compiles every value of every macro, and every file for each architecture, with warnings as errors."""

import re
import subprocess
from itertools import cycle
from pathlib import Path

import pytest

import pycudaops
from pycudaops import Aggregate, GaussianPool, NearestUpsample, RadialMask
from pycudaops.core.source import KERNEL_FOLDER, header_folders
from pycudaops.extend import stopwatch
from pycudaops.runtime import cache, compiler, toolkit
from pycudaops.testing.declarations import all_declarations
from pycudaops.testing.emulator import LIMITS
from tests.planning import both_plans, plan_of, plans_for

ARCHITECTURES = (75, 80, 90, 100)


def plans_that_no_small_case_reaches():
    for layer in (GaussianPool(3, 2, layout="NHWC"), GaussianPool(17), NearestUpsample()):
        yield from both_plans(layer, (2**20, 64, 64, 64), "float16")
    yield plan_of(RadialMask(1).op, ((1, 1, 1, 2**32), "float16"), ((1, 1, 2), "float32"))
    yield plan_of(Aggregate(1, pool=False).op, ((1, 1, 2**15, 2**15), "float16"), None)
    yield plan_of(stopwatch._EvictCache(), ((16,), "uint8"))


def features(launch):
    source = launch.source
    element = next((value for name, value in source.macros if name in ("ELEMENT", "OUT_ELEMENT", "RAW")), None)
    return {(source.path, *macro) for macro in source.macros} | {(source.path, launch.kernel, element)}


def cover(launches):
    """Return few sources that between them have every macro's every value, and every kernel in every element type."""
    offers, chosen = {}, []
    for launch in launches:
        offers.setdefault(launch.source, set()).update(features(launch))
    wanted = set().union(*offers.values())
    while wanted:
        chosen.append(max(offers, key=lambda source: len(offers[source] & wanted)))
        wanted -= offers[chosen[-1]]
    return chosen


@pytest.fixture(scope="module")
def launches():
    plans = [plan for found in all_declarations().values() for plan in plans_for(found.cases())]
    return [launch for plan in (*plans, *plans_that_no_small_case_reaches()) for launch in plan.launches]


@pytest.mark.parametrize("kilobytes", [64, 99])
@pytest.mark.slow
def test_plans_fit_cards_with_less_shared_memory(kilobytes):
    for found in all_declarations().values():
        for plan in plans_for(found.cases(), LIMITS._replace(shared_bytes=kilobytes * 1024)):
            assert max(launch.shared_bytes for launch in plan.launches) <= kilobytes * 1024, plan


FILES = sorted([*KERNEL_FOLDER.rglob("*.cu"), *Path(pycudaops.__file__).parent.glob("extend/*.cu")])


@pytest.mark.slow
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_every_kernel_is_reached_and_compiles_without_warnings(path, launches, tmp_path):
    ours = [launch for launch in launches if launch.source.path == path]
    kernels = re.findall(r"__global__ void (?:__\w+__\(.*?\)\s)?(\w+)", path.read_text())
    assert set(kernels) == {launch.kernel for launch in ours}

    sources, nvcc = cover(ours), toolkit.find_nvcc()
    options = [compiler.STANDARD, "--cubin", "-Werror=all-warnings", *(f"-I{f}" for f in header_folders(KERNEL_FOLDER))]

    def build():
        (tmp_path / "main.cu").write_text(source.text)
        command = [nvcc, *options, f"-arch=sm_{architecture}", "main.cu"]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (process.returncode, process.stdout + process.stderr) == (0, ""), (architecture, str(source))
        return cache.Binary(b"", "", {})

    for _, source, architecture in zip(range(max(len(sources), 4)), cycle(sources), cycle(ARCHITECTURES)):
        cache.cached(source, nvcc, ("compiles without warnings", architecture), build)
