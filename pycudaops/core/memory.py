"""How much more of the host's memory this process may take."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# By the controller that /proc names, which is none in version 2: the limit, the use, and the part of that which is only
# a cache of files.
_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def _room_in_control_groups() -> Iterator[int]:
    """Containers and batch systems set their limit on the process's group, or on one above it."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _FILES:
            continue
        (limit, usage, caches), own = _FILES[controller], Path(name.lstrip("/"))
        for group in (_GROUPS / controller / path for path in (own, *own.parents)):
            with suppress(OSError, ValueError):  # A container hides its group's path, and no limit is the word "max".
                room = int((group / limit).read_text()) - int((group / usage).read_text())
                with suppress(OSError):
                    statistics = map(str.split, (group / "memory.stat").read_text().splitlines())
                    room += sum(int(size) for kind, size in statistics if kind in caches)
                yield room


def available_bytes() -> int:
    import psutil

    rooms = [int(psutil.virtual_memory().available), *_room_in_control_groups()]
    if sys.platform != "win32":
        import resource

        if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            rooms.append(address_space - psutil.Process().memory_info().vms)
    return max(min(rooms), 0)
