"""A Ray cluster on loopback: a head, and two nodes of one core each. Its session lives in a process of its own."""

import ctypes
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil

HERE = Path(__file__).parent
_session = {}


def poisoned(env):
    """Return an environment whose processes crash on the words in poison/sitecustomize.py."""
    folders = [str(HERE / "poison"), str(HERE.parents[1]), env.get("PYTHONPATH")]
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


class Cluster:
    """A running cluster. A client joins it at `address`, with the environment `env`."""

    def __init__(self, env=None, nodes=2):
        command = [sys.executable, "-c", f"from tests.support.ray_cluster import serve; serve({nodes})"]
        env = poisoned(env or os.environ)
        self.process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)
        self.address, variables = pickle.load(self.process.stdout)
        self.env = env | variables

    def call(self, function, *arguments):
        """Call a module's function inside the session."""
        pickle.dump((function, arguments), self.process.stdin)
        self.process.stdin.flush()
        answer, failure = pickle.load(self.process.stdout)
        assert not failure, failure
        return answer

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()


def replace_node(index):
    """Kill one of the two nodes, with all its processes, and add another."""
    cluster, nodes = _session["cluster"], _session["nodes"]
    cluster.remove_node(nodes[index], allow_graceful=False)
    nodes[index] = cluster.add_node(**_session["options"], num_cpus=1, wait=False)


def add_node_on_demand(cpus):
    """Do what an autoscaler does: add a node once an actor is waiting for a core."""
    from ray._private.state import actors

    deadline = time.monotonic() + 300
    while not any("MapWorker" in actor["ActorClassName"] for actor in actors().values()):
        assert time.monotonic() < deadline, "no actor was asked for"
        time.sleep(0.2)
    _session["cluster"].add_node(**_session["options"], num_cpus=cpus)


def hide_from_one_node(folder):
    """Give the last node an empty disk of its own at this path. Return False if the system does not allow it."""
    new_mount_namespace = 0x20000
    if ctypes.CDLL(None).unshare(new_mount_namespace):
        return False
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)
    replace_node(1)
    _session["cluster"].wait_for_nodes()
    return True


def serve(nodes):
    from shardsmith.executors.ray.session import loopback_only

    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    with loopback_only() as safe, tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder:
        os.environ["RAY_TMPDIR"] = folder
        import ray.cluster_utils
        import ray.data

        options = {"object_store_memory": 200 << 20, "node_ip_address": "127.0.0.1", **safe}
        cluster = ray.cluster_utils.Cluster(initialize_head=True, head_node_args=options | {"num_cpus": 0})
        try:
            _session.update(cluster=cluster, options=options)
            _session["nodes"] = [cluster.add_node(**options, num_cpus=1) for _ in range(nodes)]
            ray.init(address=cluster.address)
            variables = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
            answers.write(pickle.dumps((cluster.address, variables)))
            while sys.stdin.buffer.peek(1):
                function, arguments = pickle.load(sys.stdin.buffer)
                try:
                    answers.write(pickle.dumps((function(*arguments), None)))
                except BaseException:
                    answers.write(pickle.dumps((None, traceback.format_exc())))
        finally:
            ray.shutdown()
            cluster.shutdown()
