#!/usr/bin/env bash
# Runs a shardsmith command in a Slurm allocation. Activate shardsmith's environment, which every node must see, then:
#
#     sbatch --nodes=4 jobs/slurm.sbatch run s3://text -o s3://tokens -t TOKENIZER
#
# Several nodes form a Ray cluster that lives as long as the job. Slurm requeues the job after pre-emption or the loss
# of a node, and this script does so after exit code 3 and before the time limit. Each start resumes the last.
# Exit codes 1 (the data), 2 (the call) and 4 (a bug in shardsmith) end the job, as a retry would fail again.
#
#SBATCH --job-name=shardsmith
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem-per-cpu=2G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

restarts=${SHARDSMITH_MAX_RESTARTS:-5}
start_seconds=${SHARDSMITH_START_SECONDS:-300}
nodes=${SLURM_JOB_NUM_NODES:?Submit this script with sbatch.}
signal="" run="" head="" workers="" folder=""

say() { echo "slurm.sbatch: $*" >&2; }

# Only unit descriptions pass through the object store. Naming the accelerators keeps Ray from asking a cloud
# metadata service, and free ports let two jobs share a machine.
ray_node() {
    exec ray start --block --disable-usage-stats --num-gpus=0 --resources='{"TPU": 0}' \
        --object-store-memory=536870912 --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 "$@"
}

descendants() {
    local child
    for child in $(ps -o pid= --ppid "$1"); do
        echo "$child"
        descendants "$child"
    done
}

# end SIGNAL PID, and then whatever that process leaves. `ray stop` would kill every Ray of this user on the machine.
end() {
    local deadline=$((SECONDS + 20)) family
    [[ -n $2 ]] || return 0
    mapfile -t family < <(descendants "$2")
    kill "-$1" "$2" 2>/dev/null
    while kill -0 "$2" 2>/dev/null && ((SECONDS < deadline)); do sleep 0.2; done
    kill -KILL "$2" "${family[@]}" 2>/dev/null
}

# The task on each node. Ray's sockets need a short path, which TMPDIR may not be.
# shellcheck disable=SC2317  # srun calls it
worker() {
    local folder node
    trap : TERM USR2
    folder=$(mktemp -d /tmp/ray-XXXXXX) || return
    ray_node --address="$RAY_ADDRESS" --num-cpus="${SLURM_CPUS_PER_TASK:-1}" --temp-dir="$folder" >/dev/null &
    node=$!
    wait "$node"
    end TERM "$node"
    rm -rf "$folder"
}

# Whether no signal has come and the cluster, as far as it was started, is still there.
all_well() {
    local pid
    for pid in $head $workers; do kill -0 "$pid" 2>/dev/null || return; done
    [[ -z $signal ]]
}

# Waits for the process in $run, and returns its exit code, or 3 if it had to be stopped.
watch_run() {
    while kill -0 "$run" 2>/dev/null; do
        if ! all_well; then
            # Slurm sends its TERM to the run too, and a second one would cut the run's cleanup short.
            [[ $signal != TERM ]] || sleep 2
            end TERM "$run"
            return 3
        fi
        sleep 0.5
    done
    wait "$run"
}

start_cluster() {
    local deadline=$((SECONDS + start_seconds))
    # The token reaches the nodes in srun's environment, so it is in no file and on no command line.
    RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))') || return
    export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
    export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ RAY_DATA_USAGE_DISABLED=1
    export RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0

    # A head asks cloud metadata services unless its HOME holds this file. It runs no units, so needs no ~/.aws.
    folder=$(mktemp -d /tmp/ray-XXXXXX) || return
    echo '{}' >"$folder/ray_bootstrap_config.yaml"
    export PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}
    HOME=$folder ray_node --head --port=0 --num-cpus=0 --include-dashboard=false --temp-dir="$folder" >/dev/null &
    head=$!
    until [[ -s $folder/ray_current_cluster ]]; do
        all_well && ((SECONDS < deadline)) || return
        sleep 0.5
    done
    RAY_ADDRESS=$(<"$folder/ray_current_cluster")
    export RAY_ADDRESS

    # The run goes on while any worker is left.
    srun --nodes="$nodes" --ntasks="$nodes" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --export=ALL \
        --kill-on-bad-exit=0 --wait=0 bash -c "$(declare -f ray_node descendants end worker); worker" &
    workers=$!

    # A run sizes its pool by the cores that it finds at its start.
    python - "$nodes" "$((deadline - SECONDS))" <<'PYTHON' &
import os, sys, time
import ray

wanted, deadline = int(sys.argv[1]), time.monotonic() + int(sys.argv[2])
ray.init(address=os.environ["RAY_ADDRESS"], logging_level="error")
while (joined := sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())) < wanted:
    if time.monotonic() > deadline:
        sys.exit(f"Only {joined} of {wanted} nodes have joined Ray.")
    time.sleep(0.5)
PYTHON
    run=$!
    watch_run
}

if (($# == 0)) || ! command -v shardsmith >/dev/null; then
    say "Activate shardsmith's environment, then: sbatch jobs/slurm.sbatch COMMAND ARGUMENT..."
    exit 2
fi
trap 'signal=TERM' TERM INT
trap 'signal=${signal:-USR1}' USR1
unset RAY_ADDRESS

if ((nodes == 1)) || start_cluster; then
    shardsmith "$@" &
    run=$!
    watch_run
    code=$?
else
    say "Ray did not start on all $nodes nodes."
    code=3
fi

# srun passes USR2 on to its tasks. On TERM it would kill them before they clean up.
end USR2 "$workers"
end TERM "$head"
[[ -z $folder ]] || rm -rf "$folder"

# After TERM, Slurm knows whether the job was pre-empted or cancelled, and a cancelled one must stay so.
if ((code != 0)) && [[ $signal == TERM ]]; then
    exit 143
elif ((code == 3)); then
    if ((${SLURM_RESTART_COUNT:-0} >= restarts)); then
        say "Giving up after ${SLURM_RESTART_COUNT:-0} restarts. Finished work is kept."
    elif [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
        say "Requeueing${signal:+ before the time limit}. Finished work is kept."
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$code"
