"""A job that runs in the background, so that a test can inject faults into it."""

import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
from support import ROOT, wait_until


class BackgroundJob:
    """``patch`` is Python code that runs in the driver before the job."""

    def __init__(self, name, *arguments, patch="", environment=None):
        self._directory = tempfile.TemporaryDirectory()
        self._output_path = Path(self._directory.name, "output")
        script = str(ROOT / f"jobs/{name}.py")
        statements = [
            "import runpy, signal",
            # A process that a shell starts in the background inherits an ignored SIGINT.
            "signal.signal(signal.SIGINT, signal.default_int_handler)",
            patch,
            f"runpy.run_path({script!r}, run_name='__main__')",
        ]
        command = [sys.executable, "-u", "-c", "\n".join(statements), *map(str, arguments)]
        with self._output_path.open("w") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
        self._descendants = set()

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.kill()
        for process in self._descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._directory.cleanup()

    @property
    def output(self):
        """The driver's stdout and stderr so far."""
        return self._output_path.read_text()

    def collect_descendants(self):
        """The driver's current descendants, and those that earlier calls found."""
        with suppress(psutil.NoSuchProcess):
            self._descendants.update(psutil.Process(self.process.pid).children(recursive=True))
        return self._descendants

    def wait_for(self, condition):
        """Poll ``condition``, and fail if the driver exits before it holds."""

        def check_condition():
            result = condition()
            assert result or self.process.poll() is None, self.output
            return result

        return wait_until(check_condition, 300)

    def kill(self, signal_number=signal.SIGKILL):
        self.collect_descendants()
        self.process.send_signal(signal_number)
        return self.process.wait(120)

    def wait_for_exit(self):
        return self.process.wait(400)
