"""Ray nodes from `ray start`, which report nothing and probe no cloud."""

import os
import secrets
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from support import ROOT, find_free_port, wait_until

BIN = Path(sys.executable).parent


def create_private_environment(home):
    """Without this file in ``home``, Ray's dashboard queries the clouds' metadata services."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return os.environ | {
        "HOME": str(home),
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
    }


@contextmanager
def start_process(command, **options):
    process = subprocess.Popen(command, **options)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


@contextmanager
def local_head(home, cpu_count=2):
    """A head on loopback. Yields a function that submits a job and waits for it."""
    environment = create_private_environment(home)
    environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"}
    dashboard_port = find_free_port()
    gcs_port = find_free_port()
    agent_port = find_free_port()
    address = f"http://127.0.0.1:{dashboard_port}"
    options = [
        *("--head", "--block", f"--num-cpus={cpu_count}", "--disable-usage-stats"),
        *("--node-ip-address=127.0.0.1", "--dashboard-host=127.0.0.1"),
        *(f"--port={gcs_port}", f"--dashboard-port={dashboard_port}"),
        f"--dashboard-agent-listen-port={agent_port}",
        f"--ray-client-server-port={find_free_port()}",
        *("--min-worker-port=0", "--max-worker-port=0"),
    ]

    def submit_job(*command, options=()):
        command = [BIN / "ray", "job", "submit", "--address", address, *options, "--", *command]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    submit_job.gcs_port = gcs_port
    submit_job.agent_port = agent_port
    submit_job.environment = environment
    # Ray gives a job the address of the last head that was started in this directory.
    with tempfile.TemporaryDirectory(prefix="r", ignore_cleanup_errors=True) as ray_directory:
        environment["RAY_TMPDIR"] = ray_directory
        with start_process([BIN / "ray", "start", *options], env=environment, cwd=ROOT) as process:
            submit_job.process = process
            wait_until(lambda: urllib.request.urlopen(f"{address}/api/gcs_healthz", timeout=2))
            yield submit_job
