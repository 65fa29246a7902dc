import json
from pathlib import Path

import numpy as np
import pytest


def recorded(operator):
    """Run a test on each `case` of vectors.npz for this operator."""
    cases = {}
    with np.load(Path(__file__).with_name("vectors.npz")) as vectors:
        for key in vectors:
            name, case, field = key.split("/")
            if name == operator:
                cases.setdefault(case, {})[field] = (
                    json.loads(vectors[key].item()) if field == "params" else vectors[key]
                )
    assert cases
    return pytest.mark.parametrize("case", cases.values(), ids=cases)
