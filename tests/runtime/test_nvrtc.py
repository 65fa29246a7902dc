"""NVRTC as a user's files meet it, and the package in an environment that has neither PyCUDA nor a host compiler."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pycudaops.core.errors import CompileError, PlanError, UnavailableError
from pycudaops.core.source import Source
from pycudaops.runtime.compile import compiler
from pycudaops.runtime.compile.backend import Target
from pycudaops.runtime.compile.nvrtc import Nvrtc
from tests.processes import environment

KERNEL = 'extern "C" __global__ void work'


@pytest.fixture(params=Nvrtc.installed(), ids=Nvrtc.version)
def build(request, tmp_path):
    def build(text, options=(), **macros):
        (path := tmp_path / "mine.cu").write_bytes(text.encode())
        return compiler.build(Source.of(path, macros, options=options), Target(request.param, 80), named=True)

    return build


def names(binary):
    return {kernel: [name for name, _ in found] for kernel, (_, found) in json.loads(binary.signatures).items()}


@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("\ufeff", "\r\n")], ids=["plain", "Windows"])
def test_names_are_those_that_the_preprocessor_leaves(build, tmp_path, start, line_end):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/pair.h").write_text(
        '#pragma once\n#include "../fields.h"\nstruct Pair { FIELD(low) FIELD(high) };'
    )
    (tmp_path / "fields.h").write_text("#define FIELD(name) \\\n    float name;  // it's a comment (\n")
    (tmp_path / "each.h").write_text("KIND(first)\nKIND(second)\n")
    text = f"""{start}#include "inner/pair.h"
    #include <stdint.h>
    #include "{tmp_path}/inner/pair.h"
    /* {KERNEL}(int commented) {{}}
     */ #define NAME renamed
    {KERNEL}(
    #if WITH_BIAS
        const float* bias,
    #else
        int never,
    #endif
        Pair pair, uint32_t NAME) {{
        #pragma unroll
        for (int i = 0; i < 1'0; i++) printf("// %c) %s", '(', R"x(") /*
        )x");
    }}
    #undef NAME
    #define KIND(name) extern "C" __global__ void name(int NAME) {{}}
    #include "each.h"
    """
    binary = build(text.replace("\n", line_end), options=["-O3", "-w", "--expt-relaxed-constexpr"], WITH_BIAS=1)
    assert names(binary) == {"work": ["bias", "pair", "renamed"], "first": ["NAME"], "second": ["NAME"]}
    *_, fields = dict(json.loads(binary.signatures)["work"][1])["pair"]
    assert {name: offset for name, (offset, _) in fields.items()} == {"low": 0, "high": 4}


def test_launch_bounds_may_be_any_constant_expression(build):
    bounds = "sizes::most >= 1'024 && 1 <= 2 ? (sizes::most >> 2) : 1 << 5, 2"
    text = "namespace sizes { constexpr int most = 2048; }\n" + KERNEL.replace("work", f"__launch_bounds__({bounds})")
    assert json.loads(build(text + " work() {}").signatures) == {"work": [512, []]}


def test_the_c_librarys_constants_have_their_values(build):
    wanted = {"FLT": np.finfo(np.float32), "DBL": np.finfo(np.float64)}
    checks = [
        f"{prefix}_{name} == {float(getattr(limits, member))!r}"
        for prefix, limits in wanted.items()
        for name, member in (("MAX", "max"), ("MIN", "tiny"), ("EPSILON", "eps"))
    ]
    checks += [f"M_PI == {np.pi!r}", f"M_LN2 == {float(np.log(2))!r}", "-INFINITY < -FLT_MAX", "NAN != NAN"]
    text = "#include <cmath>\n#include <float.h>\n" + "".join(f"static_assert({check});\n" for check in checks)
    assert names(build(f"{text}{KERNEL}() {{}}")) == {"work": []}


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        (f"/* one\n two */\n{KERNEL}() {{ nonsense; }}", CompileError, r"mine.cu\(3\): error.*nonsense"),
        ("int a,\n b;\n#error on purpose", CompileError, r"mine.cu\(3\).*on purpose"),
        ('\n#include "absent.h"', CompileError, r"mine.cu\(2\).*absent.h"),
        ("/* one\n two */\n#if 0\nint a;\n#elif SIZE\n#endif", PlanError, r"needs the macro SIZE \(mine.cu, line 5\)"),
        (
            "#include <cub/absent.cuh>",
            UnavailableError,
            r"^\S+mine.cu\(1\) needs.*Run `pip install 'nvidia-cuda-cccl.*`$",
        ),
    ],
)
def test_an_error_names_the_file_and_the_line(build, text, error, message):
    with pytest.raises(error, match=message):
        build(text)


def test_code_is_stale_once_any_header_may_have_changed(build, tmp_path):
    (folder := tmp_path / "more").mkdir()
    (header := folder / "size.h").write_text("constexpr int size = 1;")
    binary = build("#include <size.h>", options=[f"-I{folder}"])
    assert binary.is_current()
    header.write_text("constexpr int size = 12;")
    assert not binary.is_current()
    assert not build('#define HEADER "more/size.h"\n#include HEADER').is_current()


@pytest.fixture(params=["stub", "real"])
def bare_python(request, python, gpu_name, tmp_path):
    if request.param == "real" and gpu_name is None:
        pytest.skip("no GPU")
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import sys; sys.modules['pycuda'] = None")
    variables = {"PYTHONPATH": os.pathsep.join([str(site), environment()["PYTHONPATH"]]), "PATH": "/absent"}
    if request.param == "stub":
        variables["LD_LIBRARY_PATH"] = request.getfixturevalue("stub_driver")
    return lambda *arguments: python(*arguments, cwd=tmp_path, **variables)


@pytest.mark.slow
def test_a_call_needs_no_pycuda_if_it_is_given_out(bare_python):
    program = """
import ctypes, types, numpy as np, pytest, pycudaops
from pycudaops.runtime.gpu import Gpu

gpu, pool, x = Gpu.default(), pycudaops.GaussianPool(3, 2, 1), np.random.rand(2, 3, 8, 8).astype("f4")
ours = gpu.upload(x), gpu.allocate((2, 3, 4, 4), x.dtype)
theirs, out = (types.SimpleNamespace(__cuda_array_interface__=each.__cuda_array_interface__) for each in ours)
with pytest.raises(pycudaops.Error, match="needs PyCUDA. Give an array of your own as `out=`"):
    pool.fprop(theirs)
assert pool.fprop(theirs, out=out) is out
if hasattr(driver := ctypes.CDLL("libcuda.so.1"), "stub_launches"):
    assert ctypes.c_long.in_dll(driver, "stub_launches").value == 1
else:
    np.testing.assert_allclose(gpu.download(ours[1]), pool.fprop(x), atol=1e-6)
assert gpu.download(gpu.window(gpu.upload(x, 3), 2 * x.size, x.shape)).tobytes() == x.tobytes()
"""
    process = bare_python("-c", program)
    assert (process.returncode, process.stderr) == (0, "")


@pytest.mark.slow
def test_the_commands_need_no_pycuda(bare_python, tmp_path):
    lines = dict(line.split("  ", 1) for line in bare_python("-m", "pycudaops", "info").stdout.splitlines())
    assert lines["compiler"].strip().startswith("NVRTC 1")
    assert lines["compiler"].endswith("since PyCUDA is not installed")
    assert lines["work together"].strip().startswith("yes")

    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)).save(tmp_path / "a.png")
    process = bare_python("-m", "pycudaops", "flow", "a.png", "a.png", "-o", "a.npy", "--quality=fast", "--device=gpu")
    assert process.returncode == 0, process.stderr
    assert np.load(Path(tmp_path, "a.npy")).shape == (64, 64, 2)
