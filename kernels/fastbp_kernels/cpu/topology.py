"""How many fast physical cores the CPU has, as each operating system reports it.

The kernels keep a core's vector units busy with one thread, so a hyperthread adds nothing. An
efficiency core makes the others wait at each barrier.
"""

import ctypes
import functools
import os
import struct
import sys
from pathlib import Path

FAST_SHARE = 0.75
"""A core is fast if it has this share of the best one's capacity. Arm chips have up to three kinds
of core, of which the upper two are close."""


@functools.cache
def fast_cores() -> int | None:
    """None if the system does not say."""
    if sys.platform == "linux":
        return on_linux(Path("/sys/devices"), os.sched_getaffinity(0))
    if sys.platform == "darwin":
        return _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu")
    if sys.platform == "win32":
        relation_processor_core = 0
        query = ctypes.windll.kernel32.GetLogicalProcessorInformationEx
        size = ctypes.c_uint32()
        query(relation_processor_core, None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        if query(relation_processor_core, records, ctypes.byref(size)):
            return on_windows(records.raw)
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
    """From a SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for each core. A higher class is faster."""
    efficiency_classes, start = [], 0
    while start < len(records):
        _relationship, size, _flags, efficiency_class = struct.unpack_from("<IIBB", records, start)
        efficiency_classes.append(efficiency_class)
        start += size
    return efficiency_classes.count(max(efficiency_classes)) if efficiency_classes else None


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
