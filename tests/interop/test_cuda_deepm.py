import pytest
import torch

from pycudaops.interop import cuda_deepm
from pycudaops.testing.checks.compare import compare
from tests.recorded import recorded


@pytest.fixture
def given(case, torch_device):
    return {name: torch.tensor(data, device=torch_device) for name, data in case.items() if name != "params"}


def assert_recorded(results, case, *names, exact=False):
    assert type(results) is list
    for result, name in zip(results, names, strict=True):
        assert compare(result.cpu().numpy(), case[name], exact) <= 1


@recorded("aggregate")
def test_forward_agg(case, given):
    results = cuda_deepm.forward_agg(
        case["params"]["level"], case["params"]["norm"], given["lower"], given.get("weights")
    )
    assert_recorded(results, case, "upper", "upper_weights")


@recorded("pool_aggregate")
def test_forward_pool_agg(case, given):
    results = cuda_deepm.forward_pool_agg(**case["params"], lower=given["lower"], weights=given.get("weights"))
    assert_recorded(results, case, "upper", "upper_weights")
    assert results[0].device == given["lower"].device


@recorded("unpool")
def test_backward_agg_unpool(case, given):
    assert cuda_deepm.backward_agg_unpool(upper=given["upper"], lower=given["lower"], **case["params"]) is None
    assert_recorded([given["lower"]], case, "lower_after")


@recorded("max_pool3d")
def test_max_pool3d_takes_any_strides_and_records_no_gradient(case, given):
    strided = given["x"].mT.contiguous().mT.requires_grad_()
    assert_recorded(cuda_deepm.max_pool3d(strided, **case["params"]), case, "maxima", "indices", exact=True)


@recorded("merge")
def test_merge_corres_one_side(case, given):
    offset, step = case["params"]["offset"], case["params"]["step"]
    assert cuda_deepm.merge_corres_one_side(given["corres"], offset, given["rot"], given["merged"], step) is None
    assert_recorded([given["merged"]], case, "merged_after", exact=True)


@recorded("radial_mask")
def test_mask_correlations_radial(case, given):
    radius, alpha = torch.tensor(case["params"]["radius"], dtype=torch.float64), case["params"]["alpha"]
    assert cuda_deepm.mask_correlations_radial(given["corr"], given["targets"], radius, alpha) is None
    assert_recorded([given["corr"]], case, "corr_after")


def test_other_arrays_are_refused():
    with pytest.raises(TypeError, match="cuda_deepm: tensor is a ndarray, but must be a PyTorch tensor"):
        cuda_deepm.max_pool3d(torch.ones(1, 1, 2, 2).numpy(), 2, 2)


@pytest.mark.slow
def test_one_line_file_stands_in_and_cpu_tensors_leave_cuda_alone(python, tmp_path):
    (tmp_path / "cuda_deepm.py").write_text("from pycudaops.interop.cuda_deepm import *\n")
    program = """
import sys, torch, cuda_deepm
assert len([name for name in vars(cuda_deepm) if name[0] != "_"]) == 6
lower = torch.rand(3, 3, 6, 6)
upper, _ = cuda_deepm.forward_pool_agg(1, 0.9, lower)
cuda_deepm.backward_agg_unpool(1, upper, lower)
assert lower.max() > 1 and not torch.cuda.is_initialized() and "pycuda" not in sys.modules
"""
    process = python("-c", program, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
