import sys

import pytest

from pycudaops import Error
from pycudaops.runtime import install, libcuda, toolkit


@pytest.fixture
def bare(monkeypatch, tmp_path):
    """A machine whose only places for a toolkit are empty folders."""
    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(toolkit, "SYSTEM_ROOT", tmp_path / "system")
    monkeypatch.setattr("sys.path", [str(tmp_path / "site")])
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    return tmp_path


@pytest.mark.parametrize("root", ["path", "home", "system", "site/nvidia/cu13"])
def test_nvcc_is_found(bare, root):
    nvcc = bare / root / "bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.touch(0o755)
    assert toolkit.find_nvcc() == nvcc


@pytest.mark.parametrize(
    ("find", "message"),
    [
        (toolkit.find_nvcc, "nvcc was not found. Run `pycudaops setup-gpu`"),
        (toolkit.find_headers, "headers were not found. Run `pip install"),
        (toolkit.find_host_compiler, "apt install g"),
    ],
)
def test_what_is_missing_is_named_with_its_remedy(bare, find, message):
    with pytest.raises(Error, match=message):
        find()


def test_setup_names_everything_missing_before_it_installs(bare, monkeypatch):
    monkeypatch.setattr(libcuda, "driver_version", lambda: (12, 4))
    monkeypatch.setattr(install.sysconfig, "get_path", lambda name: str(bare))
    with pytest.raises(Error, match=r"(?s)driver 580 or later.*g\+\+.*Python's headers"):
        install.install_pycuda(report=pytest.fail)
