"""The Ray job that this process belongs to. It needs neither Ray nor a connection to a cluster."""

import json
import os
import socket

# `ray job submit` and KubeRay set this variable for a job's driver.
_JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def get_submission_id() -> str | None:
    """The ID that `ray job list` shows, or ``None`` outside a submitted job."""
    config = json.loads(os.environ.get(_JOB_CONFIG_VARIABLE, "{}"))
    return config.get("metadata", {}).get("job_submission_id")


def describe_process() -> str:
    description = f"process {os.getpid()} on {socket.gethostname()}"
    if submission_id := get_submission_id():
        return f"Ray job {submission_id}, {description}"
    return description
