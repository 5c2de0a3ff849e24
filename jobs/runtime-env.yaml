# The runtime env that submit.py gives a job. Every user of the cluster can read it, so it holds no credentials.
env_vars:
  RAY_DATA_USAGE_DISABLED: "1"
  HF_HUB_DISABLE_TELEMETRY: "1"
  # On `ray job stop`, this long between SIGTERM and SIGKILL. Ray's 3 seconds are few on a busy head.
  RAY_JOB_STOP_WAIT_TIME_S: "15"
