"""Runs the benchmarks one at a time: python benchmarks/run.py [NAME ...]

The results go into runs/bench.json. With names, the file keeps the other benchmarks' results.
"""

import json
import sys
from importlib import import_module
from pathlib import Path

from step import run_in_new_process

RESULTS_PATH = Path(__file__).parent.parent / "runs/bench.json"
# The benchmark NAME is the function benchmark_NAME of its module.
MODULE_BY_BENCHMARK = {
    "cm2net": "step",
    "cm3t": "step",
    "reading": "reading",
    "s3": "reading",
    "overhead": "overhead",
    "tracking": "tracking",
    "predicting": "predicting",
    "clips": "scaling",
    "recordings": "scaling",
    "laptop": "commands",
    "demo": "commands",
    "search": "commands",
    "series": "commands",
    "cold": "commands",
    "tenfold": "tenfold",
    "edge": "edge",
    "int8": "edge",
    "watch_speed": "watching",
    "watch_outage": "watching",
    "watch_hour": "watching",
}


def run_benchmark(name: str) -> dict[str, float]:
    module = import_module(MODULE_BY_BENCHMARK[name])
    results = getattr(module, f"benchmark_{name}")()
    return {key: round(float(value), 3) for key, value in results.items()}


def main(requested_names: list[str]) -> None:
    for name in requested_names:
        if name not in MODULE_BY_BENCHMARK:
            sys.exit(f"There is no benchmark {name!r}; there are {', '.join(MODULE_BY_BENCHMARK)}")
    all_results = {}
    if requested_names and RESULTS_PATH.exists():
        all_results = json.loads(RESULTS_PATH.read_text())
    RESULTS_PATH.parent.mkdir(exist_ok=True)
    for name in requested_names or MODULE_BY_BENCHMARK:
        results = run_in_new_process(run_benchmark, name)
        print(name)
        for key, value in results.items():
            print(f"  {key:36}{value:g}", flush=True)
        all_results |= results
        RESULTS_PATH.write_text(json.dumps(all_results, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
