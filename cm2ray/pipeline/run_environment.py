"""The software and the machine on which a run's driver executes."""

import json
import os
import platform
import socket
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from cm2ray.pipeline.run_record import Attempt
from cm2ray.ray_job import get_submission_id

_PACKAGES = ("cm2ray", "torch", "torchvision", "ray", "deepspeed", "transformers", "numpy", "av")
_GIT_TIMEOUT_SECONDS = 5


def format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def create_attempt() -> Attempt:
    versions = {package: metadata.version(package) for package in _PACKAGES}
    return Attempt(
        started=format_current_time(),
        ray_job_id=get_submission_id(),
        versions={"python": platform.python_version()} | versions,
        commit=_find_commit(),
        driver={
            "host": socket.gethostname(),
            "process_id": os.getpid(),
            "platform": platform.platform(),
            "cpus": os.process_cpu_count(),
            "gpus": torch.cuda.device_count(),
            "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        },
    )


@cache
def _find_commit() -> str | None:
    """The commit of cm2ray's checkout, or the one that pip installed from a repository."""
    root = Path(__file__).parents[2]
    if (root / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(
                command,
                cwd=root,
                stderr=subprocess.DEVNULL,
                text=True,
                timeout=_GIT_TIMEOUT_SECONDS,
            ).strip()
    origin = json.loads(metadata.distribution("cm2ray").read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id")
