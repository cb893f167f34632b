"""The CPU's fast physical cores and its level-2 cache, as each operating system reports them.

The kernels keep a core's vector units busy with one thread, so a hyperthread adds nothing. An
efficiency core makes the others wait at each barrier.
"""

import ctypes
import functools
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

FAST_SHARE = 0.75
"""A core is fast if it has this share of the best one's capacity. Arm chips have up to three kinds
of core, of which the upper two are close."""

RELATION_PROCESSOR_CORE, RELATION_CACHE = 0, 2
"""What Windows can be asked to list."""


@functools.cache
def fast_cores() -> int | None:
    """None if the system does not say."""
    if sys.platform == "linux":
        return on_linux(Path("/sys/devices"), os.sched_getaffinity(0))
    if sys.platform == "darwin":
        return _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu")
    if sys.platform == "win32":
        return on_windows(_processor_information(RELATION_PROCESSOR_CORE))
    return None


@functools.cache
def level_2_bytes() -> int | None:
    """The size of the smallest level-2 cache, or None if the system does not say."""
    if sys.platform == "linux":
        return level_2_on_linux(Path("/sys/devices"), os.sched_getaffinity(0))
    if sys.platform == "darwin":
        return _sysctl("hw.l2cachesize") or None
    if sys.platform == "win32":
        return level_2_on_windows(_processor_information(RELATION_CACHE))
    return None


def on_linux(devices: Path, allowed: set[int]) -> int | None:
    """Among the `allowed` logical CPUs. `devices` is that folder of sysfs."""
    # Intel's hybrid chips list their performance cores.
    performance = allowed & _cpu_list(_read(devices / "cpu_core/cpus"))
    folders = [devices / f"system/cpu/cpu{number}" for number in performance or allowed]

    # Arm's give each core a capacity.
    capacities = {folder: int(_read(folder / "cpu_capacity") or 0) for folder in folders}
    least = FAST_SHARE * max(capacities.values())
    fast = [folder for folder in folders if capacities[folder] >= least]

    # The hyperthreads of one core have the same list of siblings.
    cores = {_read(folder / "topology/thread_siblings_list") for folder in fast}
    return None if "" in cores else len(cores)


def on_windows(records: bytes) -> int | None:
    """From a record for each core. A higher efficiency class is faster."""
    classes = [efficiency_class for _flags, efficiency_class in _fields(records, "BB")]
    return classes.count(max(classes)) if classes else None


def level_2_on_linux(devices: Path, allowed: set[int]) -> int | None:
    """The arguments are those of `on_linux`."""
    caches = (cache for n in allowed for cache in devices.glob(f"system/cpu/cpu{n}/cache/index*"))
    sizes = [_read(cache / "size") for cache in caches if _read(cache / "level") == "2"]
    return min((1024 * int(size.removesuffix("K")) for size in sizes if size), default=None)


def level_2_on_windows(records: bytes) -> int | None:
    """From a record for each cache."""
    caches = _fields(records, "BBHI")
    return min((size for level, _ways, _line, size in caches if level == 2), default=None)


def _processor_information(relation: int) -> bytes:
    """Windows' SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX records. Empty if it gives none."""
    if sys.platform == "win32":
        query = ctypes.windll.kernel32.GetLogicalProcessorInformationEx
        size = ctypes.c_uint32()
        query(relation, None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        if query(relation, records, ctypes.byref(size)):
            return records.raw
    return b""


def _fields(records: bytes, layout: str) -> Iterator[list[int]]:
    """The first fields of each record, after its relation and its size."""
    start = 0
    while start < len(records):
        _relation, size, *fields = struct.unpack_from(f"<II{layout}", records, start)
        yield fields
        start += size


def _sysctl(name: str) -> int:
    """Zero if macOS has no such value. Performance levels came with macOS 12, and 0 is fastest."""
    value = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return value.value


def _read(file: Path) -> str:
    """Empty if this kernel or container has no such file."""
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def _cpu_list(text: str) -> set[int]:
    """{0, 1, 2, 8} for "0-2,8"."""
    ranges = [part.split("-") for part in text.split(",") if part]
    return {number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)}
