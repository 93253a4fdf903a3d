import json
import os
import socket
import subprocess
import sys
import tempfile

import pytest

import evalkit
from tests.support import two_hosts
from tests.support.processes import ROOT, query, run, started, stored

pytestmark = pytest.mark.slow

# Ray's dashboard process asks the cloud's metadata service and reports home even with usage statistics off.
# The autoscaler and the log monitor have nothing to do.
HEAD = """
import sys, ray, ray._private.node
for name in ("start_api_server", "start_monitor", "start_log_monitor"):
    setattr(ray._private.node.Node, name, lambda *_, **__: None)
cluster = ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**8, _temp_dir=sys.argv[1])
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""
ON_LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@pytest.fixture(scope="module")
def head():
    options = {"program": sys.executable, "stdin": subprocess.PIPE, "stderr": None, "env": os.environ | ON_LOOPBACK}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        started("-c", HEAD, folder, **options) as process,
    ):
        yield process.stdout.readline().strip()
        process.communicate(timeout=60)


@pytest.fixture
def cluster(head, monkeypatch):
    for name, value in ON_LOOPBACK.items():
        monkeypatch.setenv(name, value)
    return head


def test_workers_on_a_ray_cluster_send_the_same_requests_into_one_database(cluster, serve):
    here, there = serve(), serve()
    flags = ("--seed", 1, "--parallel", 2, 4, "-n", 30, "--no-test-connection")
    run("perf", "--url", here.url, *flags, "--db", "local.db")
    run("perf", "--url", there.url, *flags, "--ray", cluster, "--workers", 2, apart=True)
    assert sorted(there.prompts) == sorted(here.prompts)
    rows, arrived = stored("status = 'ok'"), {seen.prompt: seen.at for seen in there.seen}
    assert len(rows) == 60 + 3 * (2 + 4)  # with the warm-ups and the cool-downs
    assert {row["worker"] for row in rows} == {0, 1}
    workers = query("select value ->> 'clock_offset' as o, value ->> 'clock_error' as e from runs, json_each(workers)")
    assert len(workers) == 4
    assert all(0 < abs(worker["o"]) <= worker["e"] for worker in workers)  # one machine: the truth is zero
    slack = max(worker["e"] for worker in workers) + 0.01
    assert all(row["start_time"] - slack < arrived[row["prompt"]] < row["end_time"] + slack for row in rows)


def test_a_loopback_url_is_refused_if_a_node_is_another_machine(cluster, server, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "not-the-nodes-name")
    port = server.server_port
    for where in ({"url": server.url}, {"url": f"localhost:{port}"}, {"port": port}):
        with pytest.raises(evalkit.EvalkitError, match="is a loopback address"):
            evalkit.perf(**where, ray=cluster, number=1)
    assert server.seen == []


def test_no_cluster_there(server, closed_port):
    done = run("perf", "--url", server.url, "--ray", f"127.0.0.1:{closed_port}", status=2, apart=True)
    assert "No Ray cluster answers" in done.stderr


@pytest.fixture(scope="module")
def over_two_hosts():
    """A function of the node's fate. It returns what evalkit said, its exit status, and when each prompt arrived."""
    namespaces = ["--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    if not os.environ.get("CI") and subprocess.run(["unshare", *namespaces, "--time", "ip", "link"]).returncode:
        pytest.skip("it needs iproute2, and the right to make namespaces")
    load = ("--parallel", 8, "--number", 200, "--warmup-num", 0, "--no-test-connection", "--model", "m")
    words = [*namespaces, sys.executable, "-m", two_hosts.__name__, *load]
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}

    def measure(fate):
        print(fate, os.environ["EVALKIT_DB"], file=hosts.stdin, flush=True)
        told = json.loads(next(line for line in hosts.stdout if line.startswith("{")))
        assert len(dict(told["arrived"])) == len(told["arrived"])
        return told["said"], told["status"], dict(told["arrived"])

    with started(*words, program="unshare", cwd=ROOT, env=environment, stdin=subprocess.PIPE, stderr=None) as hosts:
        yield measure


def workers_by_host():
    (made,) = query("select workers from runs")
    return {worker["host"]: worker | {"index": index} for index, worker in enumerate(json.loads(made["workers"]))}


def test_two_hosts_with_different_clocks_give_exact_totals_on_one_time_line(over_two_hosts):
    _, status, arrived = over_two_hosts("kept")
    rows, workers = stored(), workers_by_host()
    assert (status, [row["status"] for row in rows]) == (0, ["ok"] * 200)
    assert sorted(row["prompt"] for row in rows) == sorted(arrived)
    assert {row["worker"] for row in rows} == {0, 1}
    for host, truth in (("node", two_hosts.OFFSET), (socket.gethostname(), 0)):
        assert abs(workers[host]["clock_offset"] - truth) <= workers[host]["clock_error"]
    slack = max(worker["clock_error"] for worker in workers.values()) + 0.01
    assert all(row["start_time"] - slack < arrived[row["prompt"]] < row["end_time"] - 0.2 + slack for row in rows)


@pytest.mark.parametrize("fate", ["killed", "unplugged"])
def test_a_lost_node_aborts_the_run_and_its_requests_are_accounted_for(over_two_hosts, fate):
    said, status, arrived = over_two_hosts(fate)
    rows, lost = stored(), workers_by_host()["node"]["index"]
    assert status == 1
    assert f"worker {lost} died: its process or its node node was lost" in " ".join(said.split())
    assert {row["status"] for row in rows} == {"ok", "cancelled"}
    assert {row["prompt"] for row in rows if row["status"] == "ok"} <= arrived.keys()
    cut_off = [row for row in rows if row["error"] == "its worker died"]
    assert {row["worker"] for row in cut_off} == {lost}
    slots = 4  # each of the node's may have sent one more, whose notice was on its way
    assert len(cut_off) <= slots >= len(arrived.keys() - {row["prompt"] for row in rows})
