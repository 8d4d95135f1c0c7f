"""Tables of variants, each run several times."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cm2ray.evaluation.formatting import round_metric


class AblationRun(NamedTuple):
    """One run of a variant. ``extra_columns`` are copied into its row."""

    table: str
    sensor: str
    variant: str
    extra_columns: Mapping[str, object]


def tabulate_ablation(
    results: Iterable[tuple[AblationRun, Mapping[str, float]]],
    split: str,
    metric_names: Sequence[str] = ("top1", "mean1"),
) -> dict[str, Any]:
    """The content of ``ablation.json``: by table, a row for each variant with its runs and mean."""
    runs: dict[tuple[str, str, str], list[Mapping[str, float]]] = {}
    extra_columns = {}
    for run, metrics in results:
        key = run.table, run.sensor, run.variant
        runs.setdefault(key, []).append(metrics)
        extra_columns[key] = run.extra_columns
    tables: dict[str, list[dict[str, Any]]] = {}
    for key, variant_runs in runs.items():
        table, sensor, variant = key
        row = {"sensor": sensor, "variant": variant, **extra_columns[key]}
        for name in metric_names:
            row[name] = _summarize_runs(name, [metrics[name] for metrics in variant_runs])
        tables.setdefault(table, []).append(row)
    return {
        "split": split,
        "runs": min(map(len, runs.values())),
        "measures": metric_names,
        "tables": tables,
    }


def _summarize_runs(key: str, values: list[float]) -> dict[str, Any]:
    deviation = round_metric(key, statistics.stdev(values)) if len(values) > 1 else None
    return {"mean": round_metric(key, statistics.mean(values)), "sd": deviation, "runs": values}
