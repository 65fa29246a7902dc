import numpy as np
import pytest

from pycudaops.matching import densify

FLAT = np.zeros((65, 97), np.uint8)
PIXELS = np.moveaxis(np.indices(FLAT.shape)[::-1], 0, -1)
POINTS = PIXELS[4::8, 4::8].reshape(-1, 2) - 0.5


def matches_for(motion, points=POINTS):
    return np.column_stack([points, points + motion, np.ones(len(points))])


def test_an_affine_motion_is_followed_between_the_matches():
    def motion(points):
        return points @ [[0.05, -0.1], [0.1, 0.02]] + (3, -7)

    flow = densify(matches_for(motion(POINTS)), FLAT)
    assert (flow.shape, flow.dtype) == ((65, 97, 2), np.float32)
    np.testing.assert_allclose(flow, motion(PIXELS), atol=0.1)


def test_motion_changes_at_an_edge_and_not_half_way_between_matches():
    image = np.where(PIXELS[..., 0] < 38, 20, 220).astype(np.uint8)
    points = POINTS[(POINTS[:, 0] < 30) | (POINTS[:, 0] > 64)]
    flow = densify(matches_for(np.where(points[:, :1] < 38, (9, 0), (-9, 0)), points), image)
    np.testing.assert_allclose(flow[:, :35, 0], 9, atol=0.5)
    np.testing.assert_allclose(flow[:, 41:, 0], -9, atol=0.5)


def test_a_match_unlike_its_neighbours_is_dropped():
    matches = matches_for((2, 1))
    matches[40, 2:4] += 50
    np.testing.assert_allclose(densify(matches, FLAT), np.broadcast_to((2, 1), PIXELS.shape), atol=1e-4)


def test_matches_may_share_a_point():
    flow = densify(np.tile([[5, 5, 8, 4]], (12, 1)), FLAT, downscale=3)
    np.testing.assert_allclose(flow, np.broadcast_to((3, -1), PIXELS.shape), atol=1e-4)


def test_a_few_matches_that_all_stand_still_give_a_still_frame():
    np.testing.assert_array_equal(densify(matches_for((0, 0))[:4], FLAT), np.zeros(PIXELS.shape))


@pytest.mark.parametrize("count", [0, 8])
def test_too_few_matches_give_unknown_flow_and_a_warning(count):
    with pytest.warns(UserWarning, match=f"only {count} matches"):
        assert np.isnan(densify(matches_for((2, 1))[:count], FLAT)).all()


@pytest.mark.parametrize(
    ("matches", "message"),
    [
        (POINTS, "must be \\(n, 4 or more\\)"),
        (matches_for(np.nan), "NaN"),
        (matches_for(0, 2 * POINTS), "must be in a"),
    ],
)
def test_bad_matches_are_refused(matches, message):
    with pytest.raises(ValueError, match=f"densify: .*{message}"):
        densify(matches, FLAT)
