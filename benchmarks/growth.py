"""The accuracy of `update`, `suggest` and a teacher's table, over three draws.

python benchmarks/growth.py classes|suggest|teacher MANIFEST OUTPUT SENSOR [SENSOR ...]

MANIFEST has labelled clips of at least three training subjects, and a test split.
"""

import csv
import random
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import mean

import cm2ray
from cm2ray.data.manifest_reading import read_manifest
from cm2ray.data.rows import Clip
from cm2ray.inference.evaluate import EvaluationOptions, evaluate_model
from cm2ray.inference.suggest import suggest_clips

DRAW_COUNT = 3
NEW_CLASS_COUNT = 5
CLIPS_PER_NEW_CLASS = 5
LABEL_COUNTS = (25, 50, 100)

Figures = dict[str, float]


class Experiment:
    def __init__(self, manifest: str, output: Path, sensors: list[str], seed: int) -> None:
        clips = read_manifest(manifest, sensors).clips
        self.train_clips = [clip for clip in clips if clip.split == "train"]
        self.test_clips = [clip for clip in clips if clip.split == "test"]
        self.subjects = sorted({clip.subject for clip in self.train_clips})
        self.sensors = sensors
        self.seed = seed
        self.directory = output / str(seed)
        self.directory.mkdir(parents=True, exist_ok=True)
        self._settings = {"seed": seed, "cache": output / "cache", "calibrate": False}

    def write_manifest(self, name: str, clips: Iterable[Clip]) -> str:
        path = self.directory / f"{name}.csv"
        with open(path, "w") as file:
            writer = csv.writer(file)
            writer.writerow(["clip_id", "label", "subject", "split", *self.sensors])
            for clip in clips:
                files = (clip.sources[sensor].recording.uri for sensor in self.sensors)
                writer.writerow([clip.clip_id, clip.label, clip.subject, clip.split, *files])
        return str(path)

    def train_model(self, name: str, clips: list[Clip], command: str, **settings: object) -> str:
        paths = {"manifest": self.write_manifest(name, clips), "output": self.directory / name}
        getattr(cm2ray, command)("laptop", **self._settings, **paths, **settings)
        return str(self.directory / name / "model")

    def evaluate_model(self, model: str, clips: list[Clip]) -> Figures:
        metrics = evaluate_model(model, self.write_manifest("test", clips), EvaluationOptions())
        return {subset: entry["top1"] for subset, entry in metrics.metrics.items()}


def remove_labels(clips: Iterable[Clip]) -> list[Clip]:
    return [replace(clip, label="") for clip in clips]


def measure_classes(experiment: Experiment) -> Figures:
    rng = random.Random(experiment.seed)
    clips = experiment.train_clips
    new_labels = rng.sample(sorted({clip.label for clip in clips}), NEW_CLASS_COUNT)
    new_clips = []
    for label in new_labels:
        new_clips += rng.sample([c for c in clips if c.label == label], CLIPS_PER_NEW_CLASS)
    old_clips = [clip for clip in clips if clip.label not in new_labels]
    base = experiment.train_model("base", old_clips, "continual")
    updated = experiment.train_model("updated", new_clips, "update", base=base)
    old_test = [clip for clip in experiment.test_clips if clip.label not in new_labels]
    new_test = [clip for clip in experiment.test_clips if clip.label in new_labels]
    results = {
        "old classes before": experiment.evaluate_model(base, old_test),
        "old classes after": experiment.evaluate_model(updated, old_test),
        "new classes": experiment.evaluate_model(updated, new_test),
    }
    return {f"{key}, {subset}": results[key][subset] for key in results for subset in results[key]}


def measure_suggestions(experiment: Experiment) -> Figures:
    subject = experiment.subjects[experiment.seed]
    first_clips = [clip for clip in experiment.train_clips if clip.subject == subject]
    pool = {clip.clip_id: clip for clip in experiment.train_clips if clip.subject != subject}
    base = experiment.train_model("base", first_clips, "continual")
    pool_manifest = experiment.write_manifest("pool", remove_labels(pool.values()))
    suggestions = suggest_clips(base, pool_manifest, max(LABEL_COUNTS)).rows
    orders = {
        "suggested": [pool[row["clip_id"]] for row in suggestions],
        "random": random.Random(experiment.seed).sample(list(pool.values()), max(LABEL_COUNTS)),
    }
    models = {"start": base}
    for order, clips in orders.items():
        for count in LABEL_COUNTS:
            name = f"{order} {count}"
            models[name] = experiment.train_model(name, clips[:count], "update", base=base)
    subset = "+".join(experiment.sensors)
    return {
        name: experiment.evaluate_model(model, experiment.test_clips)[subset]
        for name, model in models.items()
    }


def measure_teacher(experiment: Experiment) -> Figures:
    teacher, student = experiment.sensors
    subjects = experiment.subjects[experiment.seed : experiment.seed + 2]
    labelled = [clip for clip in experiment.train_clips if clip.subject in subjects]
    pairs = remove_labels(c for c in experiment.train_clips if c.subject not in subjects)
    base = experiment.train_model("base", labelled, "continual", modalities=teacher)
    recognizer = cm2ray.Recognizer.load(base)
    files = [clip.sources[teacher].recording.uri for clip in pairs]
    table = experiment.directory / "teacher.csv"
    with open(table, "w") as file:
        writer = csv.DictWriter(file, ["clip_id", *recognizer.model.task.classes[0]])
        writer.writeheader()
        for clip, prediction in zip(
            pairs, recognizer.predict_batch(**{teacher: files}), strict=True
        ):
            writer.writerow({"clip_id": clip.clip_id, **prediction.probabilities})
    sources = {"base": base, "teacher": str(table)}
    figures = {}
    for key, path in sources.items():
        model = experiment.train_model(
            f"from_{key}", pairs, "continual", modalities=student, **{key: path}
        )
        figures[f"{key}="] = experiment.evaluate_model(model, experiment.test_clips)[student]
    return figures


def main(name: str, manifest: str, output: str, *sensors: str) -> None:
    measures = {
        "classes": measure_classes,
        "suggest": measure_suggestions,
        "teacher": measure_teacher,
    }
    draws = defaultdict(list)
    for seed in range(DRAW_COUNT):
        experiment = Experiment(manifest, Path(output, name).resolve(), list(sensors), seed)
        for key, value in measures[name](experiment).items():
            draws[key].append(value)
    for key, values in draws.items():
        print(f"{key:40}{mean(values):.1f}  ({', '.join(f'{value:.1f}' for value in values)})")


if __name__ == "__main__":
    main(*sys.argv[1:])
