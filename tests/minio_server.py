"""A real S3 server, which a test may stop and start again."""

import os
import shutil
import subprocess
import sys

from support import ROOT, require_program, wait_until


def isolate_environment(address):
    """No test may reach a real cloud, or a cluster that it did not start."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://{address}",
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="secret-for-tests",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )


class Minio:
    """``prefix`` is a command under which the server and its health check run."""

    def __init__(self, directory, address, prefix=()):
        self._directory = str(directory)
        self._address = address
        self._prefix = prefix

    def start(self):
        program = shutil.which("minio") or shutil.which("minio", path=ROOT / ".tools/servers/bin")
        disabled_features = dict.fromkeys(
            ("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off"
        )
        credentials = {
            "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        }
        command = [
            require_program(program, "minio"),
            "server",
            self._directory,
            "--quiet",
            "--address",
            self._address,
        ]
        os.makedirs(self._directory, exist_ok=True)
        environment = os.environ | disabled_features | credentials | {"HOME": self._directory}
        self._process = subprocess.Popen([*self._prefix, *command], env=environment)
        health_url = f"http://{self._address}/minio/health/cluster"
        health_command = [
            *self._prefix,
            sys.executable,
            "-c",
            f"import urllib.request as r; r.urlopen({health_url!r})",
        ]
        wait_until(lambda: subprocess.run(health_command, capture_output=True).returncode == 0)
        return self

    def stop(self, *error):
        self._process.kill()
        self._process.wait()

    __enter__ = start
    __exit__ = stop
