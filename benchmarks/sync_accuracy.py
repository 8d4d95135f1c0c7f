"""The errors of `cm2ray sync` on aligned recordings whose second sensor gets a known clock.

python benchmarks/sync_accuracy.py MANIFEST REFERENCE SENSOR [--split test] [--trials 3]

SENSOR's recordings must be tables. A negative offset cuts their start, and a positive one puts
the end of another recording before it.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
from join_clips import read_table_clip

from cm2ray.data.manifest_reading import read_manifest
from cm2ray.data.timing import Clock
from cm2ray.signals.csv_format import format_csv
from cm2ray.signals.series import Series

MAX_OFFSET_SECONDS = 60
DRIFTS = (0, 0.001, -0.001)


def write_shifted_table(series: Series, other: Series, clock: Clock, path: Path) -> Clock:
    """Returns the exact clock, which counts from the file's first sample."""
    times = np.concatenate([other.timestamps - other.seconds, series.timestamps])
    rows = np.column_stack([clock.to_sensor_time(times), np.vstack([other.values, series.values])])
    rows = rows[rows[:, 0] >= 0]
    header = ",".join(["time", *(channel.name for channel in series.channels)])
    np.savetxt(path, rows, "%.4f", ",", header=header, comments="")
    return clock._replace(offset=clock.offset - rows[0, 0])


def run_sync(name: str, rows: list[list[str]], directory: Path) -> list[dict[str, Any]]:
    """Print the verdicts for the manifest of ``rows``, and return its pairs."""
    manifest_path = directory / f"{name}.csv"
    manifest_path.write_text(format_csv(rows, "\n"))
    command = [sys.executable, "-m", "cm2ray", "sync", manifest_path, "--json"]
    command += ["--out", directory / f"{name}_synchronized.csv"]
    result = subprocess.run(command, capture_output=True, text=True)
    if not result.stdout:
        raise SystemExit(result.stderr)
    pairs = json.loads(result.stdout)["pairs"]
    verdicts = Counter(pair["verdict"] for pair in pairs)
    print(f"{name}: {dict(verdicts)}, exit status {result.returncode}")
    return pairs


def print_errors(pairs: list[dict[str, Any]], clocks: list[Clock], durations: list[float]) -> None:
    """A pair's error is the greater of those at the start and the end of the overlap."""
    errors = []
    for pair, clock, seconds in zip(pairs, clocks, durations, strict=True):
        if pair["offset"] is not None:
            times = np.array([max(clock.to_reference_time(0), 0), seconds])
            actual_times = Clock(pair["offset"], pair["drift"]).to_sensor_time(times)
            errors.append(np.abs(actual_times - clock.to_sensor_time(times)).max())
    if errors:
        print(f"error: median {np.median(errors):.3f} s, maximum {max(errors):.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("reference")
    parser.add_argument("sensor")
    parser.add_argument("--split", default="test")
    parser.add_argument("--trials", type=int, default=3, help="clocks for each recording")
    arguments = parser.parse_args()

    sensors = [arguments.reference, arguments.sensor]
    header = [*sensors, "clip_id"]
    manifest = read_manifest(arguments.manifest, sensors)
    clips = [clip for clip in manifest.clips if clip.split == arguments.split]
    uris = [[clip.sources[name].recording.uri for name in sensors] for clip in clips]
    tables = [read_table_clip(clip.sources[arguments.sensor]) for clip in clips]
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        run_sync("aligned", [header, *uris], directory)
        swapped_rows = [[first[0], second[1]] for first, second in permutations(uris, 2)]
        run_sync("swapped", [header, *swapped_rows], directory)
        rows = [header]
        clocks = []
        durations = []
        for index, series in enumerate(tables):
            for trial in range(arguments.trials):
                offset = rng.uniform(-MAX_OFFSET_SECONDS, MAX_OFFSET_SECONDS)
                clock = Clock(offset, DRIFTS[trial % len(DRIFTS)])
                path = directory / f"{index}_{trial}.csv"
                clocks.append(write_shifted_table(series, tables[index - 1], clock, path))
                durations.append(series.seconds)
                rows.append([uris[index][0], str(path)])
        print_errors(run_sync("shifted", rows, directory), clocks, durations)


if __name__ == "__main__":
    main()
