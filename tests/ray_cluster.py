"""Run a two-node Ray cluster on loopback, for as long as stdin is open.

It prints its address and the variables that a client needs. Each line on stdin is a JSON list of
arguments for a `shardsmith.run()` inside this session, and is answered with a line.
"""

import json
import os
import sys
import tempfile

import shardsmith
from shardsmith.execution.ray_session import loopback_only

answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
with loopback_only() as safe, tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder:
    os.environ["RAY_TMPDIR"] = folder
    import ray.data
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 200 << 20, "node_ip_address": "127.0.0.1", **safe}
    cluster = Cluster(initialize_head=True, head_node_args=node)
    cluster.add_node(**node)
    ray.init(address=cluster.address)
    variables = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
    print(json.dumps([cluster.address, variables]), file=answers)
    for line in sys.stdin:
        result = shardsmith.run(*json.loads(line), shard_bytes=50_000)
        session = ray.data.range(3).count() == 3 and ray.data.DataContext.get_current().enable_progress_bars
        print(json.dumps({"executor": result.executor, "session_intact": session}), file=answers)
    ray.shutdown()
    cluster.shutdown()
