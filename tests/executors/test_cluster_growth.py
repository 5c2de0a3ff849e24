"""The actor pool follows a cluster that starts with no cores, as one with an autoscaler does."""

import json
import subprocess

import pytest

from tests.support import COMMAND, GPT2, write
from tests.support.ray_cluster import Cluster, add_node_on_demand

pytestmark = [pytest.mark.ray, pytest.mark.s3]


@pytest.mark.parametrize("flags", [["--workers", "4"], []], ids=["four workers", "by default"])
def test_a_run_to_s3_uses_all_four_cores_that_the_cluster_gains(s3, tmp_path, flags):
    (marks := tmp_path / "marks").mkdir()
    # An actor that encodes this text waits for the others, so the first cannot do all the work.
    source = write(tmp_path / "in.parquet", [f"MEET-IN {marks}"] * 24, group_rows=1)
    with Cluster(s3.env, nodes=0) as cluster:
        command = [*COMMAND, "run", source, "-o", f"s3://{s3.bucket()}/out", "-t", GPT2, "--json", *flags]
        command += ["--shard-bytes", "1", "--ray-address", cluster.address]
        with subprocess.Popen(command, env=cluster.env, stdout=subprocess.PIPE) as run:
            cluster.call(add_node_on_demand, 4)
            result = json.load(run.stdout)
    assert (run.returncode, result["shards_written"], len(list(marks.iterdir()))) == (0, 24, 4)
