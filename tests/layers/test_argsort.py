import gc
import weakref

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pycudaops import Argsort
from pycudaops.layers import index_check
from pycudaops.testing.checks.attempts import run_case
from pycudaops.testing.checks.kernels import check_case
from pycudaops.testing.declarations.argsort import BENCHMARKS, DATA, scatter_case, sort_case
from pycudaops.testing.emulator import LIMITS, Emulator
from tests.planning import both_plans

FLOATS = st.sampled_from(["float16", "bfloat16", "float32", "float64"])


def sorted_indices(layer, side, values, dtype=np.float32):
    return side.download(layer.fprop(side.upload(np.array(values, dtype)))[1]).tolist()


def test_ties_keep_the_lower_index_first_in_both_directions(side):
    assert sorted_indices(Argsort(2, descending=True), side, [3, 2, 3, 2, 1, 1]) == [0, 2]
    assert sorted_indices(Argsort(), side, [0.0, -0.0, 0.0, -0.0]) == [0, 1, 2, 3]
    assert sorted_indices(Argsort(descending=True), side, [-0.0, 0.0, -0.0, 1]) == [3, 0, 1, 2]


def test_nan_of_either_sign_is_greatest(side):
    values = [-np.nan, np.nan, -np.inf, np.inf, -1, 1]
    assert sorted_indices(Argsort(), side, values) == [2, 4, 5, 3, 0, 1]
    assert sorted_indices(Argsort(descending=True), side, values) == [0, 1, 3, 5, 4, 2]


def test_denormals_keep_their_order(side):
    assert sorted_indices(Argsort(), side, [3e-45, 0, -1e-45, 1e-45]) == [2, 1, 3, 0]


@given(st.integers(0, 60), st.booleans(), FLOATS)
def test_definition_agrees_with_pythons_stable_sort(width, descending, dtype):
    x = DATA["awkward"](np.random.default_rng(width), (width,), dtype)
    with np.errstate(invalid="ignore"):
        keys = [(1, 0) if np.isnan(value) else (0, value) for value in x.astype(np.float64)]
    expected = sorted(range(width), key=keys.__getitem__, reverse=descending)
    values, indices = Argsort(descending=descending).fprop(x)
    assert (indices.tolist(), indices.dtype, values.tobytes()) == (expected, np.int32, x[expected].tobytes())


@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(bits=st.floats(0, 14), share=st.sampled_from([1, 0.5, 0.1, 0.01]), descending=st.booleans(), dtype=FLOATS)
def test_kernels_on_random_shapes(gpu_name, bits, share, descending, dtype):
    width = int(2**bits)
    k = int(width * share)
    for case in (sort_case(Argsort(k, descending=descending), (3, width), dtype), scatter_case(k, (3, width), dtype)):
        assert run_case(case, emulate=gpu_name is None) == 0


@pytest.mark.parametrize(
    "case",
    [sort_case(Argsort(1024), (1, 32000), "float64"), sort_case(Argsort(), (1, 16000)), scatter_case(None, (1, 17000))],
    ids=str,
)
def test_kernels_for_a_card_with_little_shared_memory(case):
    assert check_case(case, [Emulator(limits=LIMITS._replace(shared_bytes=64 * 1024))]) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("width", "dtype"), [(32768, "float32"), (53248, "float16"), (25000, "float64")])
def test_widest_rows_in_a_block(width, dtype):
    """On a real card, so few rows would be shared among many blocks."""
    case = sort_case(Argsort(descending=True), (1, width), dtype)
    assert check_case(case, [Emulator(limits=LIMITS._replace(multiprocessors=1))]) == 0


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("data", DATA)
def test_definition_of_top_k_is_the_start_of_the_sort(data, descending):
    x = DATA[data](np.random.default_rng(0), (3, 2, 400), "float32")
    whole = Argsort(descending=descending).fprop(x)[1]
    for k in (1, 7, 50):
        assert np.array_equal(Argsort(k, descending=descending).fprop(x)[1], whole[..., :k])


@given(st.integers(1, 5000), st.floats(0, 30), st.floats(0, 1), FLOATS)
def test_scratch_is_at_most_one_and_a_half_full_results(rows, bits, exponent, name):
    width, dtype = int(2**bits), np.dtype(name)
    for k in (width, int(width**exponent)):
        for plan in both_plans(Argsort(k), [(rows, width)], dtype):
            assert plan.scratch_bytes <= 1.5 * rows * width * (dtype.itemsize + 4)


def test_bprop_uses_the_last_fprop(side):
    layer = Argsort(2, descending=True)
    values, _ = layer.fprop(side.upload(np.array([[1.0, 9, 4], [7, 2, 3]])))
    assert side.download(layer.bprop(values)).tolist() == [[0, 9, 4], [7, 0, 3]]


def test_numpy_indices_may_have_any_strides():
    dx = Argsort().bprop(np.array([[10.0, 20, 30]]), indices=np.array([[1, 0, 2]])[:, ::-1])
    assert dx.tolist() == [[20, 30, 10]]


def test_stray_index_leaves_out_untouched_or_is_skipped(side):
    dy, indices, out = (side.upload(np.array([row])) for row in ([10.0, 20, 30], [2, 3, 0], [7.0, 7, 7]))
    with pytest.raises(ValueError, match="indices holds 3"):
        Argsort().bprop(dy, indices=indices, out=out)
    assert side.download(out).tolist() == [[7, 7, 7]]
    assert side.download(Argsort().bprop(dy, indices=indices, out=out, check=False)).tolist() == [[30, 0, 10]]


@pytest.mark.parametrize(
    ("shape", "axis", "k"),
    [
        *(((5, 37, 70), axis, 4) for axis in (0, 1, -1)),
        ((141, 300), -1, None),  # A block takes several rows at a time, and the last takes fewer.
        ((21, 17_000), -1, None),  # A row is longer than a run.
        ((7, 200_000), -1, 2),  # The places limit how many rows a block takes.
        ((2, 17_000), -1, None),  # So few such rows keep their bits in global memory.
        ((2, 1000, 1900), 1, 2),  # So do lines whose bits are too many for a block.
    ],
    ids=str,
)
def test_an_index_that_repeats_along_the_axis_is_refused(side, shape, axis, k):
    """One of its two gradients would be lost. The same index in another row is no repeat."""
    layer, x = Argsort(k, axis=axis), np.random.default_rng(0).random(shape, np.float32) + 1
    values, indices = layer.fprop(x)
    dx = side.download(layer.bprop(side.upload(values), indices=side.upload(indices)))
    assert np.count_nonzero(dx == x) == values.size
    last_row = np.moveaxis(indices, axis, -1)[(-1,) * (len(shape) - 1)]
    last_row[0] = last_row[-1]
    with pytest.raises(ValueError, match=f"indices holds {last_row[0]}, .* differ from the rest of its row"):
        layer.bprop(side.upload(values), indices=side.upload(indices))


def test_a_block_that_checks_many_runs_forgets_each_and_misses_none(side, monkeypatch):
    monkeypatch.setattr(index_check, "_MOST_BLOCKS", 2)
    indices = np.tile(np.arange(1001, dtype=np.int32), (70, 1))
    dy = side.upload(np.ones(indices.shape, np.float32))
    assert side.download(Argsort().bprop(dy, indices=side.upload(indices))).all()
    for row in (0, 35, 69):
        repeating = indices.copy()
        repeating[row, 1000] = row
        with pytest.raises(ValueError, match=f"indices holds {row},"):
            Argsort().bprop(dy, indices=side.upload(repeating))


@pytest.mark.parametrize("width", [100, 70_000])
def test_unchecked_repeated_indices_stay_in_bounds(device, width):
    buffer = device.upload(np.full(width + 200, 7, np.float32))
    dy, indices = device.upload(np.ones(width, np.float32)), device.upload(np.full(width, width - 1, np.int32))
    Argsort().bprop(dy, indices=indices, out=device.window(buffer, 100, (width,)), check=False)
    assert device.download(buffer).tolist() == [7] * 100 + [0] * (width - 1) + [1] + [7] * 100


def test_out_is_a_pair_that_is_returned_and_must_not_overlap(side):
    x = side.upload(np.array([2, 1], np.float32))
    out = side.upload(np.zeros(2, np.float32)), side.upload(np.zeros(2, np.int32))
    assert Argsort().fprop(x, out=out) is out
    assert [side.download(array).tolist() for array in out] == [[1, 2], [1, 0]]
    with pytest.raises(ValueError, match="out overlaps x"):
        Argsort().fprop(x, out=(x, out[1]))
    shared = np.zeros(2, np.float32)
    with pytest.raises(ValueError, match="out overlaps itself"):
        Argsort().fprop(np.ones(2, np.float32), out=(shared, shared.view(np.int32)))


def test_inference_keeps_no_indices():
    layer = Argsort()
    kept, dropped = (weakref.ref(layer.fprop(np.ones(3), inference=flag)[1]) for flag in (False, True))
    gc.collect()
    assert kept() is not None
    assert dropped() is None


@pytest.mark.parametrize(
    ("rows", "width", "k"), [*BENCHMARKS, (3, 5_000_001, None), (300, 50257, None), (2, 9_000_001, 700_000)]
)
def test_agrees_with_pytorch(gpu, rows, width, k):
    torch = pytest.importorskip("torch")
    x = gpu.upload(np.random.default_rng(0).standard_normal((rows, width), np.float32))
    for descending in (False, True):
        ours = Argsort(k, descending=descending).fprop(x)
        theirs = torch.sort(torch.as_tensor(x, device="cuda"), stable=True, descending=descending)
        for mine, reference in zip(ours, theirs, strict=True):
            assert torch.equal(torch.as_tensor(mine, device="cuda").to(reference.dtype), reference[:, :k])
    del theirs, reference
    torch.cuda.empty_cache()
