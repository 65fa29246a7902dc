"""nvcc compiles every value of every macro, and every file for each architecture, with warnings as errors.

`make oldest-nvcc` names the oldest that we claim in OLDEST_NVCC, and that compiles for a V100 too. NVRTC compiles the
same variants in its newest release here, and one of each file in its oldest.
"""

import os
import re
import subprocess
from functools import partial
from itertools import cycle
from pathlib import Path

import pytest

from pycudaops import Aggregate, GaussianPool, NearestUpsample, RadialMask, Resize
from pycudaops.core.source import KERNEL_FOLDER, header_folders
from pycudaops.extend import stopwatch
from pycudaops.runtime.compile import cache, compiler, toolkit
from pycudaops.runtime.compile.backend import STANDARD, Target
from pycudaops.runtime.compile.nvcc import Nvcc
from pycudaops.runtime.compile.nvrtc import Nvrtc
from pycudaops.testing.declarations import all_declarations
from pycudaops.testing.emulator import LIMITS
from pycudaops.testing.emulator.compiler import compile_for_host
from tests.planning import both_plans, plan_of, plans_for

ARCHITECTURES = (75, 80, 90, 100)
NVRTC_SEAM = [path.read_bytes() for path in sorted(Path(compiler.__file__).parent.glob("*.*"))]


def plans_that_no_small_case_reaches():
    pools = GaussianPool(3, 2, layout="NHWC"), GaussianPool(17, 1), GaussianPool(17, 9)
    for layer in (*pools, NearestUpsample(), Resize(scale=1.5)):
        yield from both_plans(layer, [(2**20, 64, 64, 64)], "float16")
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


FILES = sorted(KERNEL_FOLDER.rglob("*.cu"))


@pytest.mark.slow
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_every_kernel_is_reached_and_compiles_without_warnings(path, launches, tmp_path):
    ours = [launch for launch in launches if launch.source.path == path]
    kernels = re.findall(r"__global__ void (?:(?:__\w+__|MAX_REGISTERS)\(.*?\)\s)?(\w+)", path.read_text())
    assert set(kernels) == {launch.kernel for launch in ours}

    sources = cover(ours)
    for _, source, architecture in zip(range(max(len(sources), 4)), cycle(sources), cycle(ARCHITECTURES)):
        compile_without_warnings(source, toolkit.every_nvcc()[0], architecture, tmp_path)


@pytest.mark.skipif("OLDEST_NVCC" not in os.environ, reason="`make oldest-nvcc` runs this")
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_the_oldest_nvcc_compiles(path, launches, tmp_path):
    nvcc, most = Path(os.environ["OLDEST_NVCC"]), int(os.environ.get("VARIANTS") or 10**6)
    assert Nvcc(nvcc).version().startswith("{}.{}.".format(*toolkit.LEAST_VERSION))
    sources = cover([launch for launch in launches if launch.source.path == path])
    jobs = [job for source, newer in zip(sources, cycle((80, 90))) for job in ((source, 70), (source, newer))]
    for source, architecture in jobs[:most]:
        compile_without_warnings(source, nvcc, architecture, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_nvrtc_compiles_and_reads_the_same_signatures(path, launches):
    """g++ is the other witness, since the self-test has had it compile these anyway."""
    sources, installed = cover([launch for launch in launches if launch.source.path == path]), Nvrtc.installed()
    oldest, newest = (pick(installed, key=lambda each: each.version()) for pick in (min, max))
    jobs = [(source, Target(newest, architecture)) for source, architecture in zip(sources, cycle((90, 75)))]
    for source, target in (*jobs, (sources[0], Target(oldest, min(set(oldest.architectures()) & {70, 75})))):
        build = partial(compiler.build, source, target, named=True)
        binary = cache.cached(source, target.compiler.path, (target.architecture, NVRTC_SEAM), build)
        assert binary.image.startswith(b"\x7fELF")
        assert source != sources[0] or binary.signatures == compile_for_host(source).signatures


def compile_without_warnings(source, nvcc, architecture, folder):
    options = [STANDARD, "--cubin", "-Werror=all-warnings", *(f"-I{f}" for f in header_folders(KERNEL_FOLDER))]
    options += [f"-ccbin={host}"] if (host := toolkit.conda_compiler(nvcc)) else []

    def build():
        (folder / "main.cu").write_text(source.text)
        command = [nvcc, *options, f"-arch=sm_{architecture}", "main.cu"]
        process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert (process.returncode, process.stdout + process.stderr) == (0, ""), (
            f"sm_{architecture} {source}\n{process.stderr}"
        )
        return cache.Binary(b"", "", {})

    cache.cached(source, nvcc, ("compiles without warnings", architecture), build)
