"""Kill actors, nodes and drivers during runs, and compare each output with that of an undisturbed run.

The runs use a two-node Ray cluster and SeaweedFS.

python -m benchmarks.suites.fault_recovery CORPUS [--kills 50] [--seed 0]
"""

import argparse
import random
import sys
from collections import Counter
from pathlib import Path

from benchmarks.harness.measuring import MATERIAL
from benchmarks.harness.results import add_save_option, recording, row, table
from benchmarks.harness.s3_server import seaweedfs
from tests.support import cli, cli_json
from tests.support.chaos import VICTIMS, stored, storm
from tests.support.ray_cluster import Cluster

_KILLS_IN_A_ROUND = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=5, help="the longest wait for the next kill")
    add_save_option(parser)
    given = parser.parse_args()
    seeded, kills, endings = random.Random(given.seed), Counter[str](), Counter[int]()
    with recording("fault_recovery", given.save), seaweedfs() as s3, Cluster(s3.env) as cluster:
        bucket = s3.bucket()
        s3.fs.put(f"{given.corpus}/", f"{bucket}/in/", recursive=True)
        arguments = [f"s3://{bucket}/in", "-t", MATERIAL / "gpt2", "--format", "megatron", "--shard-bytes", 4_000_000]
        output = f"{bucket}/out"
        arguments += ["-o", f"s3://{output}"]
        expected = cli_json(*arguments, env=s3.env)
        calm = stored(s3, output)
        table("round", "kills", "exit codes", "same bytes", "verify")
        while kills.total() < given.kills:
            s3.fs.rm(list(map(f"{output}/{{}}".format, calm)))
            victims = seeded.choices(VICTIMS, [2, 1, 3, 2], k=min(_KILLS_IN_A_ROUND, given.kills - kills.total()))
            result, killed, codes = storm(arguments, cluster, victims, seeded.random(), given.seconds)
            same = stored(s3, output) == calm and result["rejects"] == expected["rejects"]
            passes = cli("verify", f"s3://{output}", env=s3.env).returncode == 0
            kills += killed
            endings.update(codes)
            row(str(endings[0]), str(dict(killed)), str(codes), str(same), str(passes))
            if not (same and passes):
                sys.exit("The output differs.")
    print(f"\n{kills.total()} kills: {dict(kills)}. Exit codes: {dict(endings)}. Every output is unchanged.")


if __name__ == "__main__":
    main()
