from functools import partial

import pytest
from click.testing import CliRunner

from pycudaops.cli import main
from pycudaops.flow import Flow


@pytest.fixture
def flow(gpu_name):
    return partial(Flow, device="gpu" if gpu_name else "cpu")


@pytest.fixture
def command(gpu_name):
    return ["flow", "--quality", "fast", "--device", "gpu" if gpu_name else "cpu"]


@pytest.fixture
def run(command):
    """Runs `pycudaops flow` in this process, with the words of a line."""
    return lambda line, *more: CliRunner().invoke(main, [*command, *line.split(), *more], catch_exceptions=False)
