"""Runs in a network namespace of its own: starts two Ray nodes on loopback, and then the command in its arguments.

The second node is killed once a probe is running on it. Ray looks for its own address and for cloud metadata, and
here has nowhere to look.
"""

import fcntl
import socket
import struct
import subprocess
import sys

import psutil
from command_line import eventually
from ray.cluster_utils import Cluster

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def probes_on(node):
    """Each process that torchblame starts has a mark, which is that of its worker."""
    found = []
    for process in psutil.process_iter(["environ"]):
        variables = process.info["environ"] or {}
        if variables.get("NODE") == node and "TORCHBLAME_RUN" in variables:
            found.append(process)
    return found


def is_probing(node):
    marks = [process.info["environ"] for process in probes_on(node)]
    return any("TORCHBLAME_PROBE" in each for each in marks) or len(marks) > 2


def main(*command):
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == []
    fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    cluster = Cluster()
    nodes = {}
    try:
        for name in ("first", "second"):
            nodes[name] = cluster.add_node(
                num_cpus=1,
                node_ip_address="127.0.0.1",
                include_dashboard=False,
                object_store_memory=100 << 20,
                env_vars={"NODE": name},
            )
        run = subprocess.Popen([word.replace("ADDRESS", cluster.address) for word in command])
        eventually(lambda: run.poll() is not None or is_probing("second"))
        cluster.remove_node(nodes["second"], allow_graceful=False)
        return run.wait()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
