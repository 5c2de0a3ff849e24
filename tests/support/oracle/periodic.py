"""Read lists of ids as JSON, and print for each the runs that OLMo-core's instance filter would reject it for."""

import json
import sys

import numpy as np
from olmo_core.data.numpy_dataset import InstanceFilterConfig
from olmo_core.data.utils import find_periodic_sequences

rule = InstanceFilterConfig()


def find_runs(ids):
    runs = find_periodic_sequences(np.array(ids), rule.repetition_max_period, rule.repetition_min_period)
    return [[int(run.start), int(run.end), run.period] for run in runs if run.times >= rule.repetition_max_count]


json.dump(list(map(find_runs, json.load(sys.stdin))), sys.stdout)
