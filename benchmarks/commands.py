"""Whole commands, from their start to their exit, against the first release.

The runs stay in runs/bench, where the benchmarks of deployment find their models.
"""

import json
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from baseline import ROOT, CommandResult, get_data_directory, run_command

RUNS_DIRECTORY = ROOT / "runs/bench"
DEMO_CAMERAS = "modalities=[rgb,ir,depth]"
COLD_REPEAT_COUNT = 5


def run_training(name: str, *arguments: object, is_baseline: bool = False) -> CommandResult:
    output = RUNS_DIRECTORY / name
    shutil.rmtree(output, ignore_errors=True)
    return run_command(*arguments, f"output={output}", is_baseline=is_baseline)


def read_test_accuracies(name: str) -> dict[str, float]:
    metrics = json.loads((RUNS_DIRECTORY / name / "metrics.json").read_text())["test"]
    return {f"{name}_top1_{subset}": entry["top1"] for subset, entry in metrics.items()}


def compare_training(name: str, *arguments: object) -> tuple[dict[str, float], CommandResult]:
    baseline = run_training(f"{name}_baseline", *arguments, is_baseline=True)
    current = run_training(name, *arguments)
    results = {
        f"{name}_speedup": baseline.seconds / current.seconds,
        f"{name}_seconds": current.seconds,
        f"{name}_baseline_seconds": baseline.seconds,
    }
    return results | read_test_accuracies(name) | read_test_accuracies(f"{name}_baseline"), current


def measure_later_stage_start(result: CommandResult) -> float:
    """The longest time from the step before a later stage to the end of its first epoch."""
    delays = []
    previous_step_seconds = 0.0
    for seconds, line in result.lines:
        if line.startswith("["):
            previous_step_seconds = seconds
        elif re.match(r"  train .*, prompted by .*: epoch 1,", line):
            delays.append(seconds - previous_step_seconds)
    return max(delays)


def benchmark_laptop() -> dict[str, float]:
    manifest = get_data_directory() / "utd_mhad/manifest.csv"
    arguments = "continual", "laptop", f"manifest={manifest}", "modalities=[rgb,depth]"
    return compare_training("laptop", *arguments)[0]


def benchmark_demo() -> dict[str, float]:
    """The demo's three cameras, on an idle machine and beside a process that takes one core."""
    arguments = "continual", "demo", DEMO_CAMERAS
    results, idle = compare_training("demo", *arguments)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            busy = run_training("demo_busy", *arguments)
        finally:
            busy_process.kill()
    results["later_stage_start_seconds"] = measure_later_stage_start(idle)
    results["busy_slowdown"] = busy.seconds / idle.seconds
    return results


def benchmark_search() -> dict[str, float]:
    return compare_training("search", "search", "demo", DEMO_CAMERAS)[0]


def benchmark_series() -> dict[str, float]:
    """The first release reads no tables."""
    manifest = get_data_directory() / "utd_27/manifest.csv"
    arguments = "continual", "laptop", f"manifest={manifest}", "modalities=[skeleton,imu]"
    result = run_training("series", *arguments)
    return {"series_seconds": result.seconds} | read_test_accuracies("series")


def get_export(name: str, *options: object) -> Path:
    """The export of a run of this module."""
    directory = RUNS_DIRECTORY / name / ("int8" if options else "onnx")
    if not directory.exists():
        run_command("export", RUNS_DIRECTORY / name / "model", "--out", directory, *options)
    return directory


def benchmark_cold() -> dict[str, float]:
    """``predict`` on one clip, in a new process. It needs the runs of ``laptop``."""
    clip = f"rgb={get_data_directory()}/utd_mhad/rgb/a1_s6_t1.mp4"
    baseline_model = RUNS_DIRECTORY / "laptop_baseline/model"
    models = {
        "baseline": baseline_model,
        "same_model": baseline_model,
        "laptop": RUNS_DIRECTORY / "laptop/model",
        "laptop_export": get_export("laptop"),
    }
    timings: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(COLD_REPEAT_COUNT):
        for name, model in models.items():
            result = run_command("predict", model, clip, is_baseline=name == "baseline")
            timings[name].append(result.seconds)
    seconds = {name: statistics.median(values) for name, values in timings.items()}
    baseline_seconds = seconds.pop("baseline")
    speedups = {f"cold_{name}_speedup": baseline_seconds / value for name, value in seconds.items()}
    return speedups | {"cold_baseline_seconds": baseline_seconds}
