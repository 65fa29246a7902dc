"""Where work on host arrays runs, for the classes that have a `device` hyperparameter."""

import sys
import weakref

from pycudaops.core.errors import DeviceError, UnavailableError
from pycudaops.runtime.compile import choice
from pycudaops.runtime.cuda import cards, driver
from pycudaops.runtime.device import Device
from pycudaops.runtime.gpu import Gpu

CHOICES = ("auto", "gpu", "cpu")


class Placement:
    """With the `choice` "auto", a GPU that cannot be used gives the CPU from then on."""

    def __init__(self, owner: str, choice: str) -> None:
        self._owner, self._choice = owner, choice
        self._usable: set[Gpu] = set()
        self._notices: list[str] = []

    def device(self) -> Device | None:
        """Return None for the CPU."""
        if self._choice == "cpu":
            return None
        try:
            return self._find_gpu()
        except (UnavailableError, DeviceError) as error:
            if self._choice == "gpu" or (isinstance(error, DeviceError) and not driver.forked):
                raise
            self._choice, self._notices = "cpu", [f"{self._owner}: using the CPU, since {str(error).splitlines()[0]}"]
            return None

    def announce(self) -> None:
        """Say once why the CPU is used. Call it when work starts, so that a refusal stays one line."""
        notices, self._notices = self._notices, []
        if notices and sys.stderr:  # If it is closed, `print` would take standard output.
            print(*notices, file=sys.stderr)

    def _find_gpu(self) -> Device:
        if (gpu := Gpu.default()) not in self._usable:
            cards.require_supported(gpu.context.architecture)
            choice.choose(gpu.context.architecture)
            self._usable.add(gpu)
            # Whoever gives host arrays never sees the device's memory, and so has no other way to let go of it.
            weakref.finalize(self, gpu.release_memory).atexit = False
        return gpu
