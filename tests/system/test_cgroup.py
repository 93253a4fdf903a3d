"""A container's limits, in the files of both versions of control groups."""

import os
from pathlib import Path

import pytest

from evalkit.commands.eval.second_pass import scoring_threads
from evalkit.config.load import LoadSettings
from evalkit.load.schedule import Load
from evalkit.run.workers import worker_count
from evalkit_server import cgroup

MIB = 2**20
CASES = {
    "version 2, in a container": (
        "0::/",
        {
            "cpu.max": "350000 100000\n",
            "memory.max": f"{300 * MIB}\n",
            "memory.stat": f"anon {90 * MIB}\nfile {150 * MIB}\nshmem {10 * MIB}\n",
        },
    ),
    "version 2, with the limits on a job above": (
        "0::/job/step",
        {
            "job/cpu.max": "300000 100000\n",
            "job/memory.max": f"{300 * MIB}\n",
            "job/memory.stat": f"anon {100 * MIB}\n",
            "job/step/cpu.max": "max 100000\n",
            "job/step/memory.max": "max\n",
            "job/step/memory.stat": "anon 0\n",
        },
    ),
    "version 1, in a container that sees only its own group": (
        "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n1:name=systemd:/a:b\n0::/",
        {
            "cpu,cpuacct/cpu.cfs_quota_us": "150000\n",
            "cpu,cpuacct/cpu.cfs_period_us": "50000\n",
            "memory/memory.limit_in_bytes": f"{300 * MIB}\n",
            "memory/memory.stat": f"rss 1\ntotal_cache {150 * MIB}\ntotal_rss {100 * MIB}\n",
        },
    ),
}


@pytest.fixture
def limited(monkeypatch):
    def limit(memberships, files):
        for name, text in {"self": memberships, **{f"mount/{name}": text for name, text in files.items()}}.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)

    monkeypatch.setattr(cgroup, "_MEMBERSHIPS", Path("self"))
    monkeypatch.setattr(cgroup, "_MOUNT", Path("mount"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    return limit


@pytest.mark.parametrize("case", CASES)
def test_workers_and_memory_stay_within_the_limits(limited, case):
    limited(*CASES[case])
    assert worker_count(LoadSettings(), Load(10_000, None, None, None)) == 2  # of three cores, one is left free
    assert cgroup.free_memory() == 200 * MIB
    assert scoring_threads() == 1


@pytest.mark.parametrize(
    ("files", "cores"),
    [({}, 64), ({"cpu.max": "max 100000"}, 64), ({"cpu.max": "20000 100000"}, 1), ({"cpu.max": "9900000 100000"}, 64)],
)
def test_a_quota_only_lowers_the_cores_and_leaves_one(limited, files, cores):
    limited("0::/", files | {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"})
    assert cgroup.within_cpu_quota(64) == cores
    assert cgroup.free_memory() > 300 * MIB
