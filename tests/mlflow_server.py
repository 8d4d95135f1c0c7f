"""A real MLflow server from its own environment, which `.ci/run` installs."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from urllib.request import urlopen

from support import ROOT, require_program, wait_until

# The server would otherwise download a model catalog, report usage and start job workers.
_OFFLINE_VARIABLES = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


@contextmanager
def run_mlflow_server(directory, port):
    """Yields the tracking URI."""
    program = require_program(shutil.which("mlflow", path=ROOT / ".tools/mlflow/bin"), "mlflow")
    command = [program, "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command.append(f"--backend-store-uri=sqlite:///{directory}/mlflow.db")
    environment = os.environ | _OFFLINE_VARIABLES
    with open(f"{directory}/server.log", "w") as log:
        process = subprocess.Popen(
            command, cwd=directory, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    uri = f"http://127.0.0.1:{port}"
    try:
        wait_until(lambda: urlopen(f"{uri}/health").status == 200, seconds=180)
        yield uri
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
