"""The physical cores and the caches, from what each system reports of real chips."""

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
        ({"siblings": ["0,2", "1,3", "0,2", "1,3"]}, range(4), (2, 2)),
        ({"siblings": ["0,2", "1,3", "0,2", "1,3"]}, [0, 2], (1, 1)),
        ({"siblings": HYBRID_INTEL, "performance": "0-3"}, range(8), (6, 2)),
        ({"siblings": HYBRID_INTEL, "performance": "0,1-3"}, [3, 4, 5], (3, 1)),
        ({"siblings": HYBRID_INTEL, "performance": "0-3"}, [4, 5, 6], (3, 3)),
        ({"siblings": range(8), "capacities": [380] * 4 + [870] * 3 + [1024]}, range(8), (8, 4)),
        ({"siblings": []}, range(4), None),
    ],
)
def test_linux(tmp_path, chip, allowed, wanted):
    assert topology.cores_on_linux(sysfs(tmp_path, **chip), set(allowed)) == wanted


@pytest.mark.parametrize(
    ("classes", "wanted"), [([0] * 4, (4, 4)), ([1] * 6 + [0] * 8, (14, 6)), ([], None)]
)
def test_windows(classes, wanted):
    records = b"".join(struct.pack("<IIBB38x", 0, 48, 1, each) for each in classes)
    assert topology.cores_on_windows(records) == wanted


@pytest.mark.parametrize(
    ("allowed", "level", "wanted"),
    [({0, 1}, 2, [1280, 2048]), ({1}, 2, [2048]), ({0, 1}, 3, [18432]), ({2}, 2, [])],
)
def test_the_caches_on_linux(tmp_path, allowed, level, wanted):
    for cpu, level_2 in enumerate([1280, 2048]):
        caches = [(1, 48, cpu), (2, level_2, cpu), (3, 18432, "0-1")]
        for index, (its_level, size, sharers) in enumerate(caches):
            (cache := tmp_path / f"system/cpu/cpu{cpu}/cache/index{index}").mkdir(parents=True)
            (cache / "level").write_text(f"{its_level}\n")
            (cache / "size").write_text(f"{size}K\n")
            (cache / "shared_cpu_list").write_text(f"{sharers}\n")
    assert sorted(topology.caches_on_linux(tmp_path, allowed, level)) == [n << 10 for n in wanted]


def test_the_caches_on_windows():
    caches = [(1, 48 << 10), (2, 2 << 20), (2, 1280 << 10), (3, 18 << 20)]
    records = b"".join(struct.pack("<IIBBHI40x", 2, 56, level, 8, 64, n) for level, n in caches)
    assert topology.caches_on_windows(records, 2) == [2 << 20, 1280 << 10]
    assert topology.caches_on_windows(b"", 2) == []


def test_this_machine():
    assert 1 <= topology.cores().fast <= topology.cores().total <= psutil.cpu_count()
    assert all(size >= 1 << 17 for size in topology.caches(2))
