from functools import partial

import pytest

from pycudaops.matching import Matcher


@pytest.fixture
def matcher(gpu_name):
    """Makes a matcher on the GPU if there is one, else on the CPU."""
    return partial(Matcher, device="gpu" if gpu_name else "cpu")
