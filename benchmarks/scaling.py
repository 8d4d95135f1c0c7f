"""Time and memory on large inputs: 10,000 clips, 100,000 rows and half an hour of video."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import write_recording

from cm2ray.data import demo

SMALL_MODEL = Path(__file__).parent.parent / "tests/released/1/cm2net"
POLL_SECONDS = 0.5
CLIPS_PER_RECORDING = 400
SENSORS = ("rgb", "ir", "depth")


def measure_command(*arguments: object) -> dict[str, float]:
    """A command's seconds, and the peak resident bytes of its driver and its training worker."""
    start_time = time.perf_counter()
    peak_bytes = {"driver": 0, "worker": 0}
    command = [sys.executable, "-m", "cm2ray", *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak_bytes["driver"] = max(peak_bytes["driver"], driver.memory_info().rss)
                for worker in filter(is_training_worker, driver.children(recursive=True)):
                    peak_bytes["worker"] = max(peak_bytes["worker"], worker.memory_info().rss)
            time.sleep(POLL_SECONDS)
    assert driver.returncode == 0, f"{command} failed"
    return {"seconds": time.perf_counter() - start_time, **peak_bytes}


def is_training_worker(process: psutil.Process) -> bool:
    return "RayTrainWorker" in " ".join(process.cmdline()[:1])


def measure_training(directory: str, clip_count: int) -> dict[str, float]:
    """Train on ``clip_count`` hard links to the demo's RGB clips in ``directory``."""
    files = sorted(Path(directory, "rgb").iterdir())
    lines = ["label,split,rgb"]
    for index in range(clip_count):
        repetition, file_index = divmod(index, len(files))
        link_name = f"{clip_count}-{index}.mp4"
        os.link(files[file_index], f"{directory}/{link_name}")
        label = files[file_index].stem.removeprefix("train_").rpartition("_")[0]
        split = {0: "val", 1: "test"}.get(repetition % 10, "train")
        lines.append(f"{label},{split},{link_name}")
    manifest_path = Path(directory, "links.csv")
    manifest_path.write_text("\n".join(lines))
    overrides = f"manifest={manifest_path}", f"output={directory}/{clip_count}", "epochs=2"
    return measure_command("continual", "demo", *overrides)


def write_large_manifest(directory: str, row_count: int) -> Path:
    """A manifest of three sensors, whose recordings hold only their names, so that they differ."""
    lines = [f"label,subject,start,end,{','.join(SENSORS)}"]
    for row in range(row_count):
        recording_index, clip_index = divmod(row, CLIPS_PER_RECORDING)
        files = [f"{recording_index}-{sensor}.mp4" for sensor in SENSORS]
        start = 3.0 * clip_index
        cells = [f"class {row % 34}", f"person {recording_index % 15}", start, start + 2.5, *files]
        lines.append(",".join(map(str, cells)))
        if clip_index == 0:
            for file in files:
                Path(directory, file).write_text(file)
    manifest_path = Path(directory, "manifest.csv")
    manifest_path.write_text("\n".join(lines))
    return manifest_path


def measure_planning_seconds(directory: str, row_count: int) -> float:
    """The time from reading the manifest to the finished plan."""
    from cm2ray.config import load_settings
    from cm2ray.pipeline.run import METHODS, plan_report

    manifest_path = write_large_manifest(directory, row_count)
    start_time = time.perf_counter()
    settings = load_settings("laptop", {"manifest": manifest_path, "output": f"{directory}/out"})
    with contextlib.redirect_stdout(io.StringIO()):
        [context] = METHODS[settings.method].prepare_run(settings)
        context.graph.list_pending([plan_report(context)])
    return time.perf_counter() - start_time


def benchmark_clips() -> dict[str, float]:
    """The demo's encoder on RGB for 2 epochs, with 1,000 and with 10,000 clips."""
    with tempfile.TemporaryDirectory() as directory:
        demo.generate_dataset(directory, {"train": 10})
        small_cost = measure_training(directory, 1000)
        large_cost = measure_training(directory, 10_000)
        # The first plan includes the imports.
        measure_planning_seconds(directory, 100)
        small_planning_seconds = measure_planning_seconds(directory, 10_000)
        large_planning_seconds = measure_planning_seconds(directory, 100_000)
    results = {f"tenfold_{key}": large_cost[key] / small_cost[key] for key in small_cost}
    results["tenfold_planning"] = large_planning_seconds / small_planning_seconds
    results["planning_seconds"] = large_planning_seconds
    return results


def measure_timeline(directory: str, minutes: int) -> dict[str, float]:
    path = Path(directory, f"{minutes}.mp4")
    write_recording(path, minutes)
    return measure_command("predict", SMALL_MODEL, f"rgb={path}", "--timeline")


def benchmark_recordings() -> dict[str, float]:
    """A timeline of 3 and of 30 minutes. The model is tiny, so its cost masks no growth."""
    with tempfile.TemporaryDirectory() as directory:
        short_cost = measure_timeline(directory, 3)
        long_cost = measure_timeline(directory, 30)
    return {
        f"tenfold_timeline_{key}": long_cost[key] / short_cost[key] for key in ("seconds", "driver")
    }
