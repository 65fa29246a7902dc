from types import SimpleNamespace

import pytest
import torch

from pycudaops.core.bounded import BoundedCache
from pycudaops.interop.torch import replay, stand_in
from pycudaops.runtime.arrays import library_of
from pycudaops.runtime.arrays.base import ArrayLibrary
from pycudaops.runtime.arrays.torch import element_type, torch_type
from pycudaops.testing.emulator import Emulator


class EmulatedTensors(ArrayLibrary):
    """Takes CPU tensors for those of a card, whose kernels the emulator runs."""

    has_current_stream = True

    def view(self, array, name):
        assert array.is_contiguous()
        return self.describe(name, tuple(array.shape), element_type(array, name), Emulator(), array.data_ptr())

    def allocator(self, device, shape, dtype):
        return lambda _: (tensor := torch.empty(shape, dtype=torch_type(dtype)), tensor.data_ptr())


EMULATED_TENSORS = EmulatedTensors()


@pytest.fixture
def as_if_on_a_card(monkeypatch):
    """`interpolate` would leave a CPU tensor to PyTorch."""
    monkeypatch.setattr(stand_in, "is_on_a_card", lambda x: isinstance(x, torch.Tensor))


@pytest.fixture
def card(request, monkeypatch, gpu_name):
    """A `device` whose tensors take the routes of CUDA's: the GPU, or else the CPU under the emulator.

    `replayed` lists the shapes of the results that the warm path has allocated.
    """
    found = SimpleNamespace(device="cuda" if gpu_name and torch.cuda.is_available() else "cpu", replayed=[])
    if found.device == "cpu":
        for kind in replay.PLAIN_TENSORS:
            monkeypatch.setitem(library_of, kind, EMULATED_TENSORS)
        monkeypatch.setattr(replay, "_places", BoundedCache(limit=1000))
        monkeypatch.setattr(replay, "_current_device", lambda: -1, raising=False)
        monkeypatch.setattr(replay, "_stream_of", lambda device: 0, raising=False)
        request.getfixturevalue("as_if_on_a_card")

    def empty(shape, strides, dtype):
        found.replayed.append(shape)
        return torch.empty_strided(shape, strides, dtype=dtype, device=found.device)

    monkeypatch.setattr(replay, "_empty", empty)
    return found
