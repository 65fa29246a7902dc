"""Makes a large call from a small case by repeating its batch, so that NumPy can still check the results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import Case, Layer
from pycudaops.extend.derivatives import derivatives_of
from pycudaops.runtime.gpu import Gpu
from pycudaops.testing.checks.compare import TOLERANCES, Mismatch, compare, generator_for, poison
from pycudaops.testing.checks.terms import Terms

_SUM_TOLERANCE = 1e-3  # Adding the same terms again and again makes rounding errors that do not cancel.


def _unbatched(case: Case, count: int) -> tuple[set[int], set[int]]:
    """Return the places of the inputs that the op says all samples share, and those of their gradients."""
    op = case.layer.op if isinstance(case.layer, Layer) else case.layer
    if not (shared := getattr(op, "unbatched_inputs", ())):
        return set(), set()
    derivatives, is_backward = derivatives_of(type(op)), case.method == "bprop"
    positional = list(derivatives.incoming if is_backward else derivatives.forward.inputs)[: count - len(case.named)]
    gradients = {i for i, name in enumerate(derivatives.outgoing.values()) if is_backward and name in shared}
    return {i for i, name in enumerate((*positional, *case.named)) if name in shared}, gradients


def _repeats_of(arrays: Sequence[Any], batch: int, unbatched: set[int], repeats: int) -> list[int]:
    """An array is part of the batch if its first axis is as long as the first input's, and the op does not deny it."""
    return [
        repeats if array is not None and array.shape[:1] == (batch,) and i not in unbatched else 1
        for i, array in enumerate(arrays)
    ]


def _check_copies(case: Case, name: str, found: Array, result: Array, repeats: int, slack: Callable[[], Array]) -> None:
    periods = found.reshape(repeats, *result.shape)
    compare(periods[0], result, case.exact, name=name, tolerance=case.tolerance, slack=slack)
    bits = periods.view(f"u{periods.itemsize}")
    if not case.repeatable:
        compare(periods[-1], result, name=name, tolerance=case.tolerance, slack=slack)
    elif not (bits[1:] == bits[0]).all():
        raise Mismatch(f"equal inputs gave different values of {name}")


def _check_total(case: Case, name: str, found: Array, result: Array, repeats: int) -> None:
    """A result of the whole batch is a sum, as a weight's gradient is, or does not grow, as a mean does not."""
    tolerance = max(case.tolerance or 0, TOLERANCES.get(result.dtype.name, 0), _SUM_TOLERANCE)
    wanted, got = result.astype(np.float64), found.astype(np.float64)
    allowed = tolerance * np.abs(wanted).max(initial=1)
    if not any(np.allclose(got / times, wanted, rtol=0, atol=allowed, equal_nan=True) for times in (repeats, 1)):
        raise Mismatch(f"{name} is neither that of one batch nor {repeats} times that")


def check_repeats(case: Case, repeats: int) -> tuple[list[Any], list[Any]]:
    """Run the large call on the GPU, and return its inputs and results there."""
    gpu, inputs = Gpu.default(), case.inputs(generator_for(case))
    expected, batch = case.results(inputs), len(inputs[0]) if inputs[0].ndim else 0
    unbatched_inputs, unbatched_results = _unbatched(case, len(inputs))
    counts = _repeats_of(inputs, batch, unbatched_inputs, repeats)
    arrays = [None if data is None else gpu.upload(data, count) for data, count in zip(inputs, counts, strict=True)]
    counts = _repeats_of(expected, batch, unbatched_results, repeats)
    if case.in_place is None:
        outs = [None if y is None else gpu.upload(poison(y), count) for y, count in zip(expected, counts, strict=True)]
    else:
        outs = [arrays[case.in_place]]
    case.bind(arrays, outs, without="input_shape")()
    names, terms = case.result_names(len(outs)), Terms(case, inputs)
    for number, (name, out, result, count) in enumerate(zip(names, outs, expected, counts, strict=True)):
        if out is None:
            continue
        if count == repeats:  # A long sum is allowed the same rounding as in the self-test.
            _check_copies(case, name, gpu.download(out), result, repeats, partial(terms.slack, number, result.dtype))
        else:
            _check_total(case, name, gpu.download(out), result, repeats)
    return arrays, outs
