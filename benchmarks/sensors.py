"""Accuracy and time on time series, beside aeon's MiniRocket and MultiRocket-Hydra.

make bench-sensors MANIFEST=utd_27/manifest.csv SENSORS='skeleton imu'

Each figure is the mean of three seeds, from the command to the test accuracy.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from scaling import measure_command

SEEDS = (0, 1, 2)
PEERS = ("minirocket", "multirocket_hydra")

# The test top-1 of each subset of sensors, and the seconds that all of them took together.
Result = tuple[dict[str, float], float]


def run_cm2ray(manifest: str, sensors: list[str], seed: int) -> Result:
    with tempfile.TemporaryDirectory() as output:
        settings = f"manifest={manifest}", f"modalities={','.join(sensors)}", f"seed={seed}"
        cost = measure_command("continual", "laptop", *settings, f"output={output}")
        metrics = json.loads(Path(output, "metrics.json").read_text())["test"]
    return {subset: entry["top1"] for subset, entry in metrics.items()}, cost["seconds"]


def run_peer(python: str, peer: str, manifest: str, sensors: list[str], seed: int) -> Result:
    """A peer fits one classifier for each sensor, and one for all together."""
    start_time = time.perf_counter()
    accuracies = {}
    for subset in dict.fromkeys([*sensors, "+".join(sensors)]):
        command = [python, Path(__file__).with_name("rocket.py"), manifest, peer, subset, str(seed)]
        accuracies[subset] = float(subprocess.check_output(command))
    return accuracies, time.perf_counter() - start_time


def print_results(name: str, results: list[Result]) -> None:
    print(f"{name}: {mean(seconds for _, seconds in results):.0f} s")
    for subset in results[0][0]:
        values = [accuracies[subset] for accuracies, _ in results]
        listing = ", ".join(f"{value:.1f}" for value in values)
        print(f"  {subset:20}{mean(values):.1f}  ({listing})", flush=True)


def main(aeon_python: str, manifest: str, *sensor_names: str) -> None:
    sensors = list(sensor_names)
    print_results("cm2ray", [run_cm2ray(manifest, sensors, seed) for seed in SEEDS])
    for peer in PEERS:
        results = [run_peer(aeon_python, peer, manifest, sensors, seed) for seed in SEEDS]
        print_results(peer, results)


if __name__ == "__main__":
    main(*sys.argv[1:])
