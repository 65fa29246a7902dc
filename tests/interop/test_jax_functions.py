"""`function_for` under each of JAX's transformations. On a machine with a GPU, JAX puts the arrays there."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

from pycudaops import Aggregate, Argsort, Backtrack, GaussianPool, RadialMask, Warp
from pycudaops.extend import Layer
from pycudaops.interop.jax import function_for
from pycudaops.runtime.gpu import Gpu
from pycudaops.testing.checks.compare import compare, generator_for
from pycudaops.testing.declarations import all_declarations
from tests.extend.examples import Affine, Declared, Gate, Multiples, Uncovered

POOL = GaussianPool(3, 2, 1)


@pytest.fixture
def doubles():
    with jax.enable_x64():
        yield


@pytest.fixture
def on_gpu(gpu_name):
    if gpu_name is None or jax.default_backend() != "gpu":
        pytest.skip("no GPU")


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def function_of(op):
    class Users(Layer[type(op)]):
        def __init__(self):
            super().__init__(op)

    return function_for(Users())


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, found in all_declarations().items() if issubclass(found.layer, Layer)])
def test_each_layer_gives_what_its_definition_does(name, doubles):
    cases = (case for case in all_declarations()[name].cases() if case.method == "fprop")
    case = next(case for case in cases if not {"alpha", "beta"} & set(case.keywords))
    inputs, op = case.inputs(generator_for(case)), case.layer.op
    scalars = {key: value for key, value in case.keywords.items() if key != "inference"}
    if name == "MergeMatches":  # Its layer takes the six numbers as one matrix.
        scalars = dict(zip("abcdef", (1.0, 0.0, 0.0, 0.0, 1.0, 0.0), strict=True), farthest=100.0)
    expected = listed(op(*(None if x is None else x.copy() for x in inputs), **scalars))
    found = listed(jax.jit(lambda *arrays: function_for(case.layer)(*arrays, **scalars))(*inputs))
    assert all(compare(np.asarray(y), wanted) <= 1 for y, wanted in zip(found, expected, strict=True))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_it_works_with_and_without_jit(dtype):
    x, pool = normal(2, 3, 8, 8, dtype=jnp.dtype(dtype)), function_for(POOL)
    for function in (pool, jax.jit(pool)):
        y, pull_back = jax.vjp(function, jnp.array(x))
        assert compare(np.asarray(y), POOL.fprop(x)) <= 1
        assert compare(np.asarray(pull_back(y)[0]), POOL.bprop(np.asarray(y))) <= 1
    assert pool(x[:0]).shape == (0, 3, 4, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda x, g: f(x, g).sum(), (0, 1)),
        lambda f: jax.grad(lambda x, g: jax.checkpoint(lambda x: f(f(x, g), g))(x).sum(), (0, 1)),
        lambda f: jax.grad(lambda x, g: jax.lax.scan(lambda y, row: (f(y, row), y), x[0], g)[1].sum(), (0, 1)),
        lambda f: jax.vmap(jax.grad(lambda x, g: f(x, g).sum(), 1), (1, 1)),
        lambda f: jax.grad(lambda x, g: jax.vmap(f, (0, None))(x, g[0]).sum(), (0, 1)),
        lambda f: jax.vmap(jax.vmap(f)),
        jax.jacrev,
    ],
    ids=["grad", "checkpoint", "scan", "vmap of grad", "grad of vmap", "nested vmap", "jacrev"],
)
def test_a_users_layer_transforms_as_its_formula_does(transform, doubles):
    gate, inputs = function_for(Gate()), [normal(3, 4, 2, dtype=float, seed=seed) for seed in (0, 1)]
    found = jax.jit(transform(lambda x, g: gate(x, g, sharpness=0.5)))(*inputs)
    jax.tree.map(assert_allclose, found, transform(lambda x, g: jnp.tanh(0.5 * x * g))(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "shapes", "order"),
    [
        (POOL, [(1, 2, 5, 4)], 3),
        (Multiples(), [(3, 4)], 2),
        (Argsort(2), [(3, 4)], 2),
        (Aggregate(1), [(3, 3, 5, 5)], 3),
        (Affine(), [(3, 4)], 1),
        (Affine(), [(3, 4), (3, 4)], 1),
        (Warp(), [(1, 2, 4, 5), (1, 2, 4, 5)], 1),
    ],
    ids=repr,
)
def test_gradients_agree_with_differences(layer, shapes, order, doubles):
    function = function_for(layer)
    inputs = [normal(*shape, dtype=float, seed=seed) for seed, shape in enumerate(shapes)]
    check_grads(lambda *given: jnp.sin(listed(function(*given))[0]), inputs, order, modes=["rev"], eps=1e-6)


def test_vmap_is_one_call_where_the_op_has_a_batch_axis():
    x, pool = normal(2, 5, 3, 8, 8), jax.vmap(function_for(POOL), in_axes=1)
    assert_allclose(pool(x), np.stack([POOL.fprop(x[:, i].copy()) for i in range(5)]), atol=1e-6)
    program = jax.jit(pool).lower(x).as_text()
    assert "tensor<10x3x8x8xf32>" in program
    assert "while" not in program


def test_each_results_gradient_arrives_or_is_an_error(doubles):
    def slope(function, loss):
        return jax.jit(jax.grad(lambda x: loss(*function(x)).sum()))(jnp.ones(1)).item()

    both, uncovered = function_for(Multiples()), function_of(Uncovered())
    assert [slope(both, loss) for loss in (jnp.add, lambda a, _: a, lambda _, b: b)] == [5, 2, 3]
    assert slope(uncovered, lambda a, _: a) == slope(function_of(Declared()), jnp.add) == 2
    with pytest.raises(NotImplementedError, match=r"Users: .*result triple .* Give that op the input dtriple"):
        slope(uncovered, jnp.add)


def test_an_input_that_the_op_updates_is_left_as_it_was():
    lower = jnp.array(before := abs(normal(3, 3, 5, 5)))
    upper, layer = abs(normal(*Aggregate(1).fprop(before)[0].shape)), Backtrack(1)
    assert_allclose(function_for(layer)(upper, lower), layer.op(upper, before.copy()), atol=1e-6)
    assert_allclose(lower, before, rtol=0)


VOLUME, TARGETS = normal(2, 2, 3, 3), normal(2, 2, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: function_for(GaussianPool), TypeError, "must be an instance of"),
        (lambda: function_for(POOL)(VOLUME.astype(int)), TypeError, "GaussianPool: x has type int32"),
        (lambda: function_for(POOL)(TARGETS), ValueError, "GaussianPool: x has shape"),
        (lambda: function_for(POOL)(None), TypeError, "GaussianPool: the array x is missing"),
        (lambda: jax.vmap(function_for(POOL))(VOLUME), ValueError, "GaussianPool: x has shape"),
        (lambda: function_for(Argsort(index_type="int64"))(VOLUME), TypeError, "Argsort: .*int64.*jax_enable_x64"),
        (lambda: function_for(Gate())(VOLUME, VOLUME, sharpness=jnp.ones(())), TypeError, "make it an input of Gate"),
        (
            lambda: jax.grad(lambda targets: function_for(RadialMask(1.0))(VOLUME, targets).sum())(TARGETS),
            ValueError,
            r"RadialMask: targets requires a gradient, but gets none. Give jax.lax.stop_gradient\(targets\)",
        ),
        (
            lambda: jax.grad(lambda upper: function_for(Backtrack(1))(upper, VOLUME).sum())(normal(3, 3, 2, 2)),
            ValueError,
            "Backtrack: upper requires a gradient, but gets none",
        ),
        (
            lambda: jax.jacrev(jax.grad(lambda flow: function_for(Warp())(VOLUME, flow).sum()))(VOLUME),
            NotImplementedError,
            "Warp: forward mode and second derivatives need",
        ),
    ],
)
def test_what_cannot_work_is_refused_while_tracing(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


def test_scratch_space_is_xlas_and_the_host_does_not_wait(on_gpu):
    sort, x = function_for(Argsort()), jnp.array(normal(2**24))
    repeated = jax.jit(lambda x: sort(-sort(-sort(-sort(x)[0])[0])[0])[0])
    Gpu.default().release_memory()
    assert np.array_equal(repeated(x), np.sort(-np.asarray(x)))
    assert not Gpu.default()._scratch.kept_bytes()

    start = time.perf_counter()
    results = [repeated(x) for _ in range(5)]
    queued = time.perf_counter()
    jax.block_until_ready(results)
    assert queued - start < time.perf_counter() - queued
