"""Run allenai/decon with its default settings: python decon_detect.py JSONL_FOLDER EVALS_FOLDER REPORT_FOLDER."""

import sys

import decon

decon.detect(decon.Config(*sys.argv[1:]))
