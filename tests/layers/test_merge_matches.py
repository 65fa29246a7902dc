import numpy as np
import pytest

from pycudaops import MergeMatches


def winner(side, points, scores, score_before=0):
    """Merges a row of candidates into the cell at (2, 2), and returns the number of the one that takes it."""
    corres = np.array([[[*point, 0, 0, score, n] for n, (point, score) in enumerate(zip(points, scores, strict=True))]])
    merged = side.upload(np.array([[[0, 0, 0, 0, score_before, -1]]], np.float32))
    return side.download(MergeMatches(0, 4).fprop(side.upload(corres.astype(np.float32)), np.eye(3), merged))[0, 0, 5]


def test_twice_the_nearest_distance_is_near_enough(side):
    assert winner(side, [(3, 2), (4, 2), (4.01, 2)], [1, 2, 3]) == 1


def test_nearest_is_capped(side):
    assert winner(side, [(18, 2), (18.01, 2)], [1, 2]) == 0
    assert winner(side, [(18.01, 2)], [1]) == -1


def test_only_a_strictly_greater_score_replaces(side):
    assert winner(side, [(2, 2)] * 3, [5, 5, np.nan]) == 0
    assert winner(side, [(2, 2)], [5], score_before=5) == -1


def test_an_exact_half_rounds_up(side):
    assert winner(side, [(2, 2)] * 4, [1, 2, 3, 4]) == 2


def test_singular_rot_leaves_merged_untouched(side):
    corres, merged = (side.upload(np.full((2, 2, 6), value, np.float32)) for value in (2, 1))
    with pytest.raises(ValueError, match=r"determinant of rot is 0\.0"):
        MergeMatches(0, 4).fprop(corres, np.zeros((3, 3)), merged)
    assert (side.download(merged) == 1).all()


def test_rot_stays_on_the_host(device):
    corres, merged = (device.upload(np.ones((2, 2, 6), np.float32)) for _ in range(2))
    with pytest.raises(TypeError, match="rot is on a device, but must be a host array"):
        MergeMatches(0, 4).fprop(corres, device.upload(np.eye(3)), merged)
