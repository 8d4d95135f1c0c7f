"""aeon's classifiers on a manifest of CSV files, from the files to the test accuracy.

python benchmarks/rocket.py MANIFEST CLASSIFIER SENSOR[+SENSOR] SEED

It runs in an environment of its own, because aeon needs older libraries than cm2ray does.
"""

import csv
import os
import sys
from pathlib import Path

import numpy as np
from aeon.classification.convolution_based import MiniRocketClassifier, MultiRocketHydraClassifier

CLASSIFIERS = {"minirocket": MiniRocketClassifier, "multirocket_hydra": MultiRocketHydraClassifier}
STEP_COUNT = 128
MAX_SCALE_RATIO = 30


def read_clip(path: Path) -> np.ndarray:
    """``(channels, steps)`` from a file whose first column is the time."""
    times, *channels = np.loadtxt(path, delimiter=",", skiprows=1).T
    points = np.linspace(times[0], times[-1], STEP_COUNT)
    return np.array([np.interp(points, times, channel) for channel in channels])


def read_split(manifest: Path, split: str, sensors: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The clips, with the channels of all ``sensors``, and their labels."""
    with manifest.open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == split]
    clips = [
        np.vstack([read_clip(manifest.parent / row[name]) for name in sensors]) for row in rows
    ]
    return np.array(clips), np.array([row["label"] for row in rows])


def main(manifest: str, classifier_name: str, subset: str, seed: str) -> None:
    train_clips, train_labels = read_split(Path(manifest), "train", subset.split("+"))
    test_clips, test_labels = read_split(Path(manifest), "test", subset.split("+"))
    scales = train_clips.std((0, 2), keepdims=True)
    # Kernels add channels up, so those with a larger unit would drown the others.
    if scales.max() > MAX_SCALE_RATIO * scales.min():
        train_clips /= scales
        test_clips /= scales
    classifier = CLASSIFIERS[classifier_name](random_state=int(seed), n_jobs=os.cpu_count())
    classifier.fit(train_clips, train_labels)
    print(100 * np.mean(classifier.predict(test_clips) == test_labels))


if __name__ == "__main__":
    main(*sys.argv[1:])
