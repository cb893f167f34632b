"""The count of fast physical cores, from what each system reports of real chips."""

import struct

import psutil
import pytest

from fastbp_kernels.cpu import topology

HYBRID_INTEL = ["0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"]
"""Each logical CPU's siblings: two performance cores with hyperthreads, and four others."""


def sysfs(root, siblings, capacities=(), performance=None):
    for number, text in enumerate(siblings):
        (root / f"system/cpu/cpu{number}/topology").mkdir(parents=True)
        (root / f"system/cpu/cpu{number}/topology/thread_siblings_list").write_text(f"{text}\n")
    for number, capacity in enumerate(capacities):
        (root / f"system/cpu/cpu{number}/cpu_capacity").write_text(f"{capacity}\n")
    if performance:
        (root / "cpu_core").mkdir()
        (root / "cpu_core/cpus").write_text(f"{performance}\n")
    return root


@pytest.mark.parametrize(
    ("chip", "allowed", "wanted"),
    [
        ({"siblings": ["0,2", "1,3", "0,2", "1,3"]}, range(4), 2),
        ({"siblings": ["0,2", "1,3", "0,2", "1,3"]}, [0, 2], 1),
        ({"siblings": HYBRID_INTEL, "performance": "0-3"}, range(8), 2),
        ({"siblings": HYBRID_INTEL, "performance": "0,1-3"}, [3, 4, 5], 1),
        ({"siblings": HYBRID_INTEL, "performance": "0-3"}, [4, 5, 6], 3),
        ({"siblings": range(8), "capacities": [380] * 4 + [870] * 3 + [1024]}, range(8), 4),
        ({"siblings": []}, range(4), None),
    ],
)
def test_linux(tmp_path, chip, allowed, wanted):
    assert topology.on_linux(sysfs(tmp_path, **chip), set(allowed)) == wanted


@pytest.mark.parametrize(("classes", "wanted"), [([0] * 4, 4), ([1] * 6 + [0] * 8, 6), ([], None)])
def test_windows(classes, wanted):
    records = b"".join(struct.pack("<IIBB38x", 0, 48, 1, each) for each in classes)
    assert topology.on_windows(records) == wanted


@pytest.mark.parametrize(("allowed", "wanted"), [({0, 1}, 1280 << 10), ({1}, 2 << 20), ({2}, None)])
def test_the_level_2_cache_on_linux(tmp_path, allowed, wanted):
    for number, level_2 in enumerate(["1280K", "2048K"]):
        for index, (level, size) in enumerate(
            [(1, "48K"), (1, "32K"), (2, level_2), (3, "18432K")]
        ):
            (cache := tmp_path / f"system/cpu/cpu{number}/cache/index{index}").mkdir(parents=True)
            (cache / "level").write_text(f"{level}\n")
            (cache / "size").write_text(f"{size}\n")
    assert topology.level_2_on_linux(tmp_path, allowed) == wanted


def test_the_level_2_cache_on_windows():
    caches = [(1, 48 << 10), (2, 2 << 20), (2, 1280 << 10), (3, 18 << 20)]
    records = b"".join(struct.pack("<IIBBHI40x", 2, 56, level, 8, 64, n) for level, n in caches)
    assert topology.level_2_on_windows(records) == 1280 << 10
    assert topology.level_2_on_windows(b"") is None


def test_this_machine():
    assert 1 <= topology.fast_cores() <= psutil.cpu_count()
    assert topology.level_2_bytes() is None or topology.level_2_bytes() >= 1 << 17
