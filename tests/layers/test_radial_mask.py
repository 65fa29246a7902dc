import numpy as np
import pytest

from pycudaops import RadialMask

ONES = np.ones((1, 1, 8, 8), np.float32)


def factors(side, layer, target):
    return side.download(layer.fprop(side.upload(ONES), side.upload(np.array([[target]], np.float32))))[0, 0]


def test_the_radius_itself_is_inside(side):
    found = factors(side, RadialMask(5, strength=2), (1, 0))
    assert (found[4, 4], found[3, 5], found[0, 6]) == (2, 2, 2)
    assert found[5, 6] == pytest.approx(25 / 50)


def test_a_weak_mask_keeps_a_share_of_far_scores(side):
    found = factors(side, RadialMask(0, strength=0.25), (2, 3))
    assert found[3, 2] == 1
    assert (np.delete(found, 3 * 8 + 2) == 0.75).all()


def test_a_target_with_nan_leaves_its_map(side):
    assert (factors(side, RadialMask(1, strength=3), (2, np.nan)) == 1).all()


def test_bprop_applies_the_last_targets(side):
    layer = RadialMask(2, strength=0.5)
    forward = factors(side, layer, (3.5, 1))
    np.testing.assert_array_equal(side.download(layer.bprop(side.upload(ONES)))[0, 0], forward)


def test_out_is_corr_itself_or_separate(device):
    buffer, targets = np.ones(65, np.float32), np.zeros((1, 1, 2), np.float32)
    with pytest.raises(ValueError, match="out overlaps corr, but must be corr itself or separate memory"):
        RadialMask(1).fprop(buffer[:64].reshape(ONES.shape), targets, out=buffer[1:].reshape(ONES.shape))
    corr, shifted = (device.window(array, start, ONES.shape) for array in [device.upload(buffer)] for start in (0, 1))
    with pytest.raises(ValueError, match="out overlaps corr"):
        RadialMask(1).fprop(corr, device.upload(targets), out=shifted)
    assert (device.download(corr) == 1).all()
