import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, recall_score

from cm2ray.data.manifest import Manifest
from cm2ray.data.rows import Clip
from cm2ray.data.task import Task
from cm2ray.evaluation.calibration import (
    compute_log_probabilities,
    fit_calibration,
    fit_temperature,
)
from cm2ray.evaluation.scores import SubsetScores, list_subsets
from cm2ray.evaluation.tasks import compute_metrics


def build_manifest(labels):
    clips = [Clip(row, "", label, "val", "", {}, {}) for row, label in enumerate(labels)]
    return Manifest("manifest.csv", ["x", "y"], clips)


@given(seed=st.integers(0, 1000), num_clips=st.integers(8, 60))
def test_metrics_agree_with_scikit_learn(seed, num_clips):
    rng = np.random.default_rng(seed)
    classes = ["a", "b", "c", "never"]
    labels = rng.choice(["a", "b", "c", "unknown", ""], num_clips).tolist()
    scores = {name: rng.normal(size=(num_clips, 4)) for name in ("x", "y")}
    for array in scores.values():
        array[rng.random(num_clips) < 0.2] = np.nan
    task = Task.from_classes(classes)
    manifest = build_manifest(labels)
    metrics = compute_metrics(
        task,
        SubsetScores.from_sensors(scores),
        task.read_targets(manifest),
        manifest.clips,
        np.ones(num_clips, bool),
        temperature_keys={"x", "y"},
    )
    for name, entry in metrics.items():
        true_labels = []
        predictions = []
        for index, label in enumerate(labels):
            rows = [scores[s][index] for s in name.split("+") if not np.isnan(scores[s][index, 0])]
            if rows and label:
                true_labels.append(label)
                predictions.append(classes[np.mean(rows, 0).argmax()])
        recall = recall_score(
            true_labels, predictions, labels=sorted(set(true_labels)), average="macro"
        )
        assert entry["clips"] == len(true_labels)
        assert entry["top1"] == pytest.approx(
            100 * accuracy_score(true_labels, predictions), abs=0.006
        )
        assert entry["mean1"] == pytest.approx(100 * recall, abs=0.006)
        assert entry.get("uncalibrated", False) == (name == "x+y")


def test_sensor_subsets_are_in_training_order_and_bounded():
    names = ["+".join(subset) for subset in list_subsets(["r", "i", "d"])]
    assert names == ["r", "i", "d", "r+i", "r+d", "i+d", "r+i+d"]
    assert len(list_subsets([str(number) for number in range(30)])) == 59


def test_calibration_recovers_temperature_that_generated_labels():
    rng = np.random.default_rng(0)
    scores = rng.uniform(-1, 1, (20_000, 5))
    targets = (scores / 0.25 + rng.gumbel(size=scores.shape)).argmax(1)
    assert fit_temperature(scores, targets) == pytest.approx(0.25, rel=0.03)


def test_calibration_limits_confidence_on_small_perfect_val_split():
    scores = np.eye(4)[np.arange(8) % 4]
    temperature = fit_temperature(scores, np.arange(8) % 4)
    assert np.exp(compute_log_probabilities(scores, temperature)).max() == pytest.approx(
        9 / 10, abs=1e-3
    )


def test_subset_without_val_clips_has_no_temperature():
    scores = {"x": np.eye(2), "y": np.array([[np.nan, np.nan], [0, 1]])}
    task = Task.from_classes(["a", "b"])
    targets = task.read_targets(build_manifest(["a", "b"]))
    is_val = np.array([True, False])
    calibration = fit_calibration(task, SubsetScores.from_sensors(scores), targets, is_val)
    assert set(calibration.temperatures) == {"x"}


def test_calibration_skips_subsets_of_only_frozen_modalities():
    scores = SubsetScores.from_sensors({"x": np.eye(2), "y": np.eye(2)})
    task = Task.from_classes(["a", "b"])
    targets = task.read_targets(build_manifest(["a", "b"]))
    calibration = fit_calibration(task, scores, targets, np.ones(2, bool), frozen_modalities=["x"])
    assert set(calibration.temperatures) == set(calibration.thresholds) == {"y", "x+y"}
