"""cm2ray-edge in a new environment, and int8 exports, on real test clips.

It needs the runs of the benchmarks ``laptop`` and ``series``, and installs the last commit.
"""

import json
import statistics
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

from baseline import ROOT, get_data_directory
from commands import COLD_REPEAT_COUNT, RUNS_DIRECTORY, get_export

from cm2ray.data.manifest_reading import read_manifest

ENVIRONMENT = ROOT / "build/edge"
DATA_BY_RUN = {"laptop": "utd_mhad", "series": "utd_27"}
LABEL_PROGRAM = """
import json, sys
from cm2ray import Recognizer
recognizer = Recognizer.load(sys.argv[1])
clips = json.load(sys.stdin)
subsets = [[name] for name in recognizer.modalities] + [recognizer.modalities]
print(json.dumps([
    [recognizer.predict(**{name: clip[name] for name in subset}).label for clip in clips]
    for subset in subsets
]))
"""


@cache
def install_edge() -> Path:
    subprocess.run([sys.executable, "-m", "venv", "--clear", ENVIRONMENT], check=True)
    requirement = f"git+file://{ROOT}#subdirectory=edge"
    subprocess.run([ENVIRONMENT / "bin/pip", "install", "--quiet", requirement], check=True)
    return ENVIRONMENT / "bin"


def list_test_clips(run: str) -> list[dict[str, str]]:
    """Each clip's files by sensor, and its ``label``."""
    manifest = read_manifest(str(get_data_directory() / DATA_BY_RUN[run] / "manifest.csv"))
    return [
        {name: source.recording.uri for name, source in clip.sources.items()}
        | {"label": clip.label}
        for clip in manifest.clips
        if clip.split == "test"
    ]


def predict_labels(python: Path | str, model: Path, clips: list[dict[str, str]]) -> list[list[str]]:
    """For each sensor alone, and then for all together."""
    command = [python, "-P", "-c", LABEL_PROGRAM, model]
    return json.loads(subprocess.check_output(command, input=json.dumps(clips).encode()))


def count_differences(first: list[list[str]], second: list[list[str]]) -> int:
    pairs = (zip(*subsets, strict=True) for subsets in zip(first, second, strict=True))
    return sum(one != other for subset in pairs for one, other in subset)


def measure_cold_seconds(*command: object) -> float:
    timings = []
    for _ in range(COLD_REPEAT_COUNT):
        start_time = time.perf_counter()
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        timings.append(time.perf_counter() - start_time)
    return statistics.median(timings)


def benchmark_edge() -> dict[str, float]:
    programs = install_edge()
    paths = (path for path in ENVIRONMENT.rglob("*") if path.is_file() and not path.is_symlink())
    results = {"edge_megabytes": sum(path.stat().st_size for path in paths) / 1e6}
    for run in DATA_BY_RUN:
        clips = list_test_clips(run)
        expected = predict_labels(sys.executable, RUNS_DIRECTORY / run / "model", clips)
        actual = predict_labels(programs / "python", get_export(run), clips)
        results[f"edge_{run}_different_labels"] = count_differences(actual, expected)
        sensors = json.loads((get_export(run) / "export.json").read_text())["sensors"]
        files = [f"{name}={clips[0][name]}" for name in sensors]
        command = programs / "cm2ray", "predict", get_export(run), *files
        results[f"edge_{run}_cold_seconds"] = measure_cold_seconds(*command)
    return results


def benchmark_int8() -> dict[str, float]:
    """``export --int8`` sees the clips outside test. Each loss is the worst subset's, in points."""
    results = {}
    for run, data in (DATA_BY_RUN | {"laptop_baseline": "utd_mhad"}).items():
        clips = list_test_clips(run.removesuffix("_baseline"))
        manifest = write_comparison_manifest(get_data_directory() / data, RUNS_DIRECTORY / run)
        exports = get_export(run), get_export(run, "--int8", manifest)
        float_labels, int8_labels = (predict_labels(sys.executable, x, clips) for x in exports)
        expected = [[clip["label"] for clip in clips]]
        added_errors = (
            count_differences([int8], expected) - count_differences([exact], expected)
            for exact, int8 in zip(float_labels, int8_labels, strict=True)
        )
        results[f"int8_{run}_loss"] = 100 * max(added_errors) / len(clips)
        sensors = json.loads((exports[1] / "export.json").read_text())["sensors"].values()
        results[f"int8_{run}_sensor_count"] = sum(each["precision"] == "int8" for each in sensors)
    return results


def write_comparison_manifest(data_directory: Path, directory: Path) -> Path:
    """Every other row outside test, with absolute paths."""
    manifest = read_manifest(str(data_directory / "manifest.csv"))
    clips = [clip for clip in manifest.clips if clip.split != "test"][::2]
    rows = [[clip.sources[name].recording.uri for name in manifest.modalities] for clip in clips]
    path = directory / "comparison.csv"
    path.write_text("\n".join(map(",".join, [manifest.modalities, *rows])))
    return path
