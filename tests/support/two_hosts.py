"""Runs `evalkit perf --ray` over two hosts, and prints what the server saw as JSON.

python -m tests.support.two_hosts FATE [FLAG ...]

It must be started in new network and process namespaces, which are the head's. The other node has its own, joined by a
cable, with another name and a monotonic clock that is `OFFSET` ahead. FATE is `kept`, `killed` or `unplugged`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import EVALKIT, wait_for
from tests.support.scripted import Scripted, faithful

HEAD, NODE, OFFSET = "10.99.0.1", "10.99.0.2", 1000
BEFORE_ITS_FATE = 60  # requests
_QUICK_TO_GIVE_UP = {"initial_delay_ms": 0, "period_ms": 1000, "timeout_ms": 3000, "failure_threshold": 3}


def shell(line):
    subprocess.run(line, shell=True, check=True)


def start_node(address):
    ray = Path(sys.executable).with_name("ray")
    script = (
        f"echo && read plugged && hostname node && ip link set lo up && ip address add {NODE}/24 dev node && "
        f"ip link set node up && exec {ray} start --block --address {address} --node-ip-address {NODE} --num-cpus 1 "
        "--object-store-memory 100000000 --disable-usage-stats >&2"
    )
    namespaces = ["--net", "--uts", "--pid", "--mount-proc", "--time", f"--monotonic={OFFSET}", "--kill-child"]
    node = subprocess.Popen(["unshare", *namespaces, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    node.stdout.readline()
    shell(f"ip link set node netns {node.pid}")
    node.stdin.write(b"\n")
    node.stdin.flush()
    return node


def main(fate, *flags):
    shell("ip link set lo up && ip link add head type veth peer name node")
    shell(f"ip address add {HEAD}/24 dev head && ip link set head up")
    shell(f"ip address add {HEAD}/32 dev lo")  # since the cable goes when the node does
    import ray._private.node

    ray._private.node.Node.start_api_server = lambda *_, **__: None  # the dashboard
    address = ray.init(
        num_cpus=1,
        include_dashboard=False,
        object_store_memory=10**8,
        _node_ip_address=HEAD,
        _temp_dir=tempfile.mkdtemp(),
        _system_config={f"health_check_{name}": value for name, value in _QUICK_TO_GIVE_UP.items()},
    ).address_info["gcs_address"]
    node = start_node(address)
    wait_for(lambda: ray.cluster_resources().get("CPU") == 2, 120)
    server = Scripted(lambda seen: faithful(seen, 0.2), host=HEAD)
    command = [EVALKIT, "perf", "--url", server.url, "--ray", address, "--workers", "2", *flags]
    client = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if fate != "kept":
        wait_for(lambda: len(server.seen) >= BEFORE_ITS_FATE or client.poll() is not None, 120)
        node.kill() if fate == "killed" else shell(f"nsenter --net --target {node.pid} ip link set node down")
    said = client.communicate()[0]
    arrived = [(seen.prompt, seen.at) for seen in server.seen]
    print(json.dumps({"status": client.returncode, "said": said, "arrived": arrived}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
