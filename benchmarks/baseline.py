"""Running commands of this checkout and of the first release, which is installed beside it."""

import os
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
BASELINE_COMMIT = "9a58a16"
BASELINE_SITE = ROOT / f"build/baseline-{BASELINE_COMMIT}"


class CommandResult(NamedTuple):
    """``lines`` pairs each line of standard output with its seconds since the command's start."""

    seconds: float
    lines: list[tuple[float, str]]


@cache
def install_baseline() -> Path:
    """It uses this environment's libraries, and the one that it alone needs."""
    if not BASELINE_SITE.exists():
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", BASELINE_SITE]
        subprocess.run([*command, "--no-deps", f"git+file://{ROOT}@{BASELINE_COMMIT}"], check=True)
        subprocess.run([*command, "beautifulsoup4"], check=True)
    return BASELINE_SITE


def run_python(*arguments: object, is_baseline: bool = False) -> CommandResult:
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if is_baseline:
        environment["PYTHONPATH"] = str(install_baseline())
    command = [sys.executable, "-P", *map(str, arguments)]
    start_time = time.perf_counter()
    # Ray's workers import from the working directory first, so it must not be the checkout.
    with subprocess.Popen(
        command, env=environment, cwd=tempfile.gettempdir(), stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout
        lines = [(time.perf_counter() - start_time, line) for line in process.stdout]
    assert process.returncode == 0, f"{command} failed"
    return CommandResult(time.perf_counter() - start_time, lines)


def run_command(*arguments: object, is_baseline: bool = False) -> CommandResult:
    return run_python("-m", "cm2ray", *arguments, is_baseline=is_baseline)


def get_data_directory() -> Path:
    if "CM2RAY_TEST_DATA" not in os.environ:
        sys.exit("Set CM2RAY_TEST_DATA to the directory that holds utd_mhad and utd_27")
    return Path(os.environ["CM2RAY_TEST_DATA"]).resolve()
