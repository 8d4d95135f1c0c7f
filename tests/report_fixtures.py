"""Synthetic report data, for tests of the report."""

import numpy as np

from cm2ray.data.manifest import Manifest
from cm2ray.data.rows import Clip
from cm2ray.data.task import Task
from cm2ray.evaluation.metrics import add_agreement
from cm2ray.evaluation.scores import SubsetScores
from cm2ray.evaluation.tasks import compute_metrics
from cm2ray.report.report_data import Curve, FeatureMap, ReportData

HOSTILE_NAMES = ["<script>document.title='run'</script>", "=1+1", '"><img src=x>', "$\\frac$ 驾驶"]


def build_report_data(num_classes, num_clips, labelled=True, sensors=("rgb", "<b>ir")):
    rng = np.random.default_rng(0)
    plain_names = (
        f"taking_laptop_from_backpack_{n}" for n in range(len(HOSTILE_NAMES), num_classes)
    )
    classes = [*HOSTILE_NAMES, *plain_names]
    frequencies = np.geomspace(1, 1 / 30, num_classes)
    targets = rng.choice(num_classes, num_clips, p=frequencies / frequencies.sum())
    clips = [
        Clip(
            n + 2,
            f"@clip{n}",
            classes[target] if labelled else "",
            ("train", "val", "test", "test")[n % 4],
            f"+s{n % 3}",
            {},
            {"<i>light": ("day", "-night", "")[n % 3], "speed": f"{n * 0.7:.1f}", "predicted": "x"},
        )
        for n, target in enumerate(targets)
    ]
    one_hot = np.eye(num_classes, dtype=np.float32)[targets]
    scores = {
        name: 0.6 * one_hot + rng.normal(0, 0.2 + 0.05 * n, one_hot.shape).astype(np.float32)
        for n, name in enumerate(sensors)
    }
    scores[sensors[-1]][::7] = np.nan
    subset_scores = SubsetScores.from_sensors(scores)
    task = Task.from_classes(classes)
    task_targets = task.read_targets(Manifest("manifest.csv", list(sensors), clips))
    metrics = {}
    for split in ("train", "val", "test"):
        is_in_split = np.array([clip.split == split for clip in clips])
        metrics[split] = compute_metrics(task, subset_scores, task_targets, clips, is_in_split, ())
        add_agreement(metrics[split], subset_scores, is_in_split & ~task_targets.labelled)
    history = [{"epoch": n, "loss": 3 / n, "val_score": 90 - 60 / n} for n in range(1, 9)]
    clip_indices = np.arange(min(num_clips, 200))
    return ReportData(
        classes=classes,
        clips=clips,
        sensors=sensors,
        scores=subset_scores,
        temperatures={"rgb": 0.08},
        default_temperature=0.1,
        metrics=metrics,
        draw_strips=lambda clip: {
            s: rng.integers(256, size=(96, 576, 3), dtype=np.uint8) for s in sensors
        },
        curves=[Curve(name, history, 8, "val") for name in sensors],
        feature_maps=[FeatureMap(sensors[0], clip_indices, scores[sensors[0]][clip_indices])],
        unchanged=[{"sensor": sensors[0], "clips": 3, "difference": 0.0}],
        lineage=[{"modalities": sensors, "data": "abc", "settings": {"manifest": "<u>.csv"}}],
    )
