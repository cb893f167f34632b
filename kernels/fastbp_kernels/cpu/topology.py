"""The CPU's physical cores and its caches, as each operating system reports them.

The kernels keep a core's vector units busy with one thread, so a hyperthread adds nothing.
"""

import ctypes
import functools
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

FAST_SHARE = 0.75
"""A core is fast if it has this share of the best one's capacity. Arm chips have up to three kinds
of core, of which the upper two are close."""

RELATION_PROCESSOR_CORE, RELATION_CACHE = 0, 2
"""What Windows can be asked to list."""


class Cores(NamedTuple):
    """Counts of physical cores."""

    total: int
    fast: int
    """Those that are not efficiency cores."""


@functools.cache
def cores() -> Cores | None:
    """None if the system does not say."""
    if sys.platform == "linux":
        return cores_on_linux(Path("/sys/devices"), os.sched_getaffinity(0))
    if sys.platform == "darwin" and (total := _sysctl("hw.physicalcpu")):
        return Cores(total, _sysctl("hw.perflevel0.physicalcpu") or total)
    if sys.platform == "win32":
        return cores_on_windows(_processor_information(RELATION_PROCESSOR_CORE))
    return None


def caches(level: int) -> list[int]:
    """The bytes in each cache of that level. It is empty if the system does not say."""
    if sys.platform == "linux":
        return caches_on_linux(Path("/sys/devices"), os.sched_getaffinity(0), level)
    if sys.platform == "darwin" and (size := _sysctl(f"hw.l{level}cachesize")):
        return [size]
    if sys.platform == "win32":
        return caches_on_windows(_processor_information(RELATION_CACHE), level)
    return []


def cores_on_linux(devices: Path, allowed: set[int]) -> Cores | None:
    """Among the `allowed` logical CPUs. `devices` is that folder of sysfs."""
    # The hyperthreads of one core have the same list of siblings.
    core = {n: _read(devices / f"system/cpu/cpu{n}/topology/thread_siblings_list") for n in allowed}

    # Intel's hybrid chips list their performance cores, and Arm's give each core a capacity.
    listed = allowed & _cpu_list(_read(devices / "cpu_core/cpus")) or allowed
    capacities = {n: int(_read(devices / f"system/cpu/cpu{n}/cpu_capacity") or 0) for n in listed}
    fast = {core[n] for n in listed if capacities[n] >= FAST_SHARE * max(capacities.values())}
    return None if "" in core.values() else Cores(len(set(core.values())), len(fast))


def cores_on_windows(records: bytes) -> Cores | None:
    """From a record for each core. A higher efficiency class is faster."""
    classes = [efficiency_class for _flags, efficiency_class in _fields(records, "BB")]
    return Cores(len(classes), classes.count(max(classes))) if classes else None


def caches_on_linux(devices: Path, allowed: set[int], level: int) -> list[int]:
    """Each CPU lists its caches, so one that is shared is known by the CPUs that share it."""
    folders = (each for n in allowed for each in devices.glob(f"system/cpu/cpu{n}/cache/index*"))
    sizes = {
        _read(folder / "shared_cpu_list"): _read(folder / "size")
        for folder in folders
        if _read(folder / "level") == str(level)
    }
    return [1024 * int(size.removesuffix("K")) for size in sizes.values() if size]


def caches_on_windows(records: bytes, level: int) -> list[int]:
    """From a record for each cache."""
    return [
        size for its_level, _ways, _line, size in _fields(records, "BBHI") if its_level == level
    ]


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
    value = ctypes.c_int64(0)  # Sizes take eight bytes, and counts fill only the low four.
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
