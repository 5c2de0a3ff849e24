#!/usr/bin/env bash
# Runs a shardsmith command up to three times, for a scheduler that cannot tell exit codes apart:
#
#     bash jobs/retry.sh shardsmith run --config job.yaml
#
# Each try resumes the one before. The script exits with the code of the last try.
set -u

for try in 1 2 3; do
    "$@"
    code=$?
    case $code in
        # Trouble with storage or the cluster, an abort, a bus error, a kill for want of memory, or a segfault.
        3 | 134 | 135 | 137 | 139) [[ $try == 3 ]] || sleep "${SHARDSMITH_RETRY_SECONDS:-60}" ;;
        *) break ;;
    esac
done
exit "$code"
