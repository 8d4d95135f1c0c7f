from dataclasses import replace

import downloads
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from cm2ray.config import load_settings
from cm2ray.data.manifest_reading import read_manifest, read_manifests_with_side_modalities
from cm2ray.data.rows import Clip
from cm2ray.data.settings import TaskSettings
from cm2ray.data.task import Targets, Task, build_side_columns, fit_task
from cm2ray.errors import UserError
from cm2ray.evaluation.scores import SubsetScores
from cm2ray.evaluation.tasks import compute_metrics


def evaluate_outputs(task, outputs, values, subjects=None):
    count = len(outputs)
    values = np.array(values)
    clips = [Clip(n, "", "", "test", subjects[n] if subjects else "", {}, {}) for n in range(count)]
    targets = Targets(values.astype(str), values, np.ones(count, bool))
    scores = SubsetScores.from_sensors({"": np.array(outputs, float)})
    return compute_metrics(task, scores, targets, clips, targets.labelled, ())[""]


def import_dataset(cli, kind, root, tmp_path):
    status, output, _ = cli("import", kind, root, "--out", tmp_path / "m.csv")
    assert status == 0
    manifest = read_manifest(str(tmp_path / "m.csv"))
    assert not manifest.problems
    settings = load_settings(kind, {"manifest": ""}).task
    task = fit_task(settings, manifest, np.ones(len(manifest.clips), bool))
    return manifest, task, task.read_targets(manifest), output


def test_epic100_annotations_give_official_subsets(real_data, tmp_path, cli):
    manifest, task, targets, output = import_dataset(cli, "epic100", real_data / "ek100", tmp_path)
    assert "138 of 138 videos are missing" in output and "there is no train" in output
    assert task.heads == [78, 211]
    assert "narration" not in (tmp_path / "m.csv").read_text()

    def evaluate_constant_prediction(verb, noun):
        scores = [
            [name == c for name in names]
            for c, names in zip((verb, noun), task.classes, strict=True)
        ]
        outputs = np.tile(np.concatenate(scores).astype(float), (len(manifest.clips), 1))
        subset_scores = SubsetScores.from_sensors({"": outputs})
        metrics = compute_metrics(
            task, subset_scores, targets, manifest.clips, targets.labelled, ()
        )
        return metrics[""]

    entry = evaluate_constant_prediction("take", "cupboard")
    assert {key: count for key, count in entry.items() if key.endswith("clips")} == {
        "clips": 9668,
        "tail_verb_clips": 1760,
        "tail_noun_clips": 1900,
        "tail_action_clips": 3105,
        "unseen_clips": 1065,
    }
    assert (entry["verb_top1"], evaluate_constant_prediction("take", "plate")["noun_top1"]) == (
        20.04,
        4.45,
    )
    assert evaluate_constant_prediction("open", "cupboard")["action_top1"] == 2.35


@given(seed=st.integers(0, 1000), verbs=st.integers(2, 9), nouns=st.integers(2, 9))
def test_actions_are_ranked_over_all_pairs(seed, verbs, nouns):
    rng = np.random.default_rng(seed)
    outputs = rng.normal(size=(20, verbs + nouns))
    values = rng.integers([verbs, nouns], size=(20, 2))
    task = Task("verb_noun", ("verb", "noun"), None, (("",) * verbs, ("",) * nouns))
    ranks = []
    for row, (verb, noun) in zip(outputs, values, strict=True):
        probabilities = np.outer(softmax(row[:verbs]), softmax(row[verbs:]))
        ranks.append((probabilities > probabilities[verb, noun]).sum())
    entry = evaluate_outputs(task, outputs, values)
    for k in (1, 5):
        assert entry[f"action_top{k}"] == pytest.approx(100 * np.mean(np.array(ranks) < k))


def test_mean_average_precision_matches_worked_example():
    task = Task("multi_label", ("a", "b", "never"))
    outputs = [[3, 0, 1], [2, 0, 2], [1, 0, 3], [0, 0, 4]]
    # a: hits at ranks 1 and 3. b: all tied, so its fraction of the clips.
    values = [[1.0, 0, 0], [0, 1, 0], [1, 0, 0], [0, 0, 0]]
    assert evaluate_outputs(task, outputs, values)["map"] == round(
        100 * ((1 + 2 / 3) / 2 + 1 / 4) / 2, 2
    )


def test_regression_merges_clips_by_subject_before_computing_error():
    task = Task("regression", ("x",), "median", (), (1.0,), (2.0,))
    # In the targets' units the predictions are 1, 3 and 21 for a, and 5 for b.
    arguments = [[0], [1], [10], [2]], [[2.0], [2], [2], [-1]], "aaab"
    expected = {"mse": (1 + 36) / 2, "baseline_mse": (1 + 4) / 2, "clip_mse": 399 / 4}
    assert evaluate_outputs(task, *arguments) == expected | {"subjects": 2, "clips": 4}
    by_mean = evaluate_outputs(replace(task, by_subject="mean"), *arguments)["mse"]
    assert by_mean == pytest.approx(((19 / 3) ** 2 + 36) / 2, abs=1e-3)


def test_udiva_import_cuts_within_task_limits_and_uses_unmasked_traits(tmp_path, cli):
    downloads.write_udiva(tmp_path / "d")
    manifest, _, targets, output = import_dataset(cli, "udiva", tmp_path / "d", tmp_path)
    assert "24 recordings are missing" in output
    subject_indices = [n for n, clip in enumerate(manifest.clips) if clip.subject == "4"]
    clips = [manifest.clips[n] for n in subject_indices]
    assert [clip.sources["rgb"].span[:2] for clip in clips] == [
        (0.5, 5.62),
        (5.62, 10.74),
        (10.74, 15.86),
    ]
    assert clips[0].sources["rgb"].recording.uri.endswith("009004/FC2_T.mp4")
    assert (clips[0].split, clips[0].extra["transcript_speaker"]) == ("test", "PART.2")
    assert targets.values[subject_indices].tolist() == [[-0.5, 0.5, -0.5, 0.5, -0.5]] * 3


def test_udiva_import_rejects_empty_task_name(tmp_path, cli):
    downloads.write_udiva(tmp_path / "d")
    for path in (tmp_path / "d").rglob("task_limits.json"):
        path.write_text('{"9004": {"": [[0, 10]]}}')
    status, _, errors = cli("import", "udiva", tmp_path / "d", "--out", tmp_path / "m.csv")
    assert status != 0
    assert "task_limits.json has a task with an empty name" in errors


def test_mpiigi_import_keeps_rows_without_behavior_and_ignores_times(tmp_path, cli):
    downloads.write_mpiigi(tmp_path / "d")
    manifest, _, targets, _ = import_dataset(cli, "mpiigi", tmp_path / "d", tmp_path)
    assert targets.labelled.all() and targets.values.sum(0).tolist() == [8, 8, *[0] * 11, 8]
    recording, span = manifest.clips[1].sources["rgb"]
    assert recording.uri.endswith("clips_train/clips_train/00001-video.mp4") and span.end is None


@pytest.mark.parametrize(
    ("kind", "cells", "expected"),
    [
        ("regression", "-0,5;1e2", [-0.5, 100]),
        ("multi_label", "TRUE;0", [1, 0]),
        ("multi_label", "2;0", "row 4: a: '2' is neither 0 nor 1"),
        ("regression", "1;NA", "row 4: B"),
        ("regression", "1;", "row 4: b is empty, but other targets"),
    ],
)
def test_target_cells_are_parsed_or_rejected(tmp_path, kind, cells, expected):
    (tmp_path / "m.csv").write_text(f"rgb;A; b\nx.mp4;0;1\ny.mp4;1;0\nz.mp4;{cells}\n")
    manifest = read_manifest(str(tmp_path / "m.csv"))

    def read_targets():
        task = fit_task(TaskSettings(kind, ("a", "B")), manifest, np.ones(3, bool))
        return task.read_targets(manifest)

    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            read_targets()
    else:
        assert read_targets().values[2].tolist() == expected


def test_automatic_split_does_not_stratify_by_regression_targets(tmp_path):
    downloads.write_table(
        tmp_path / "m.csv", ("rgb", "label"), *((f"{n}.mp4", n / 10) for n in range(100))
    )
    sides = build_side_columns("rgb", {}, TaskSettings("regression"))
    [manifest] = read_manifests_with_side_modalities(str(tmp_path / "m.csv"), sides)
    assert manifest.notes[0].endswith("70 train, 15 val, 15 test.")


def fit_regression(tmp_path, train_cells, val_cell):
    """Returns the scaled targets: those of train, then the one of val."""
    cells = [*train_cells, val_cell]
    rows = [f"{index}.mp4,{cell}" for index, cell in enumerate(cells)]
    (tmp_path / "clips.csv").write_text("\n".join(["rgb,speed", *rows]))
    manifest = read_manifest(f"{tmp_path}/clips.csv")
    is_train = np.arange(len(cells)) < len(train_cells)
    task = fit_task(TaskSettings("regression", ("speed",)), manifest, is_train)
    return task.normalize_targets(task.read_targets(manifest).values)[:, 0]


@pytest.mark.parametrize(
    "train_values",
    [[0.1] * 7, [0.3, 0.1 + 0.2], [0.1, float(np.float32(0.1))], [0.0, 0.1 + 0.2 - 0.3]],
)
def test_constant_regression_target_is_not_scaled_by_rounding_error(tmp_path, train_values):
    expected = [0] * len(train_values) + [2 - train_values[0]]
    assert fit_regression(tmp_path, train_values, 2) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("mean", "std"), [(0, 1e-9), (1.8e9, 100), (48.1, 1e-4)])
def test_regression_target_with_small_variance_is_standardized(tmp_path, mean, std):
    scaled = fit_regression(tmp_path, [mean - std, mean + std], mean + 2 * std)
    assert scaled == pytest.approx([-1, 1, 2], abs=1e-4)


@pytest.mark.parametrize("cell", ["nan", "inf", "9" * 400, "1e99", "1e20"], ids=lambda c: c[:4])
def test_regression_target_that_overflows_the_loss_is_rejected(tmp_path, cell):
    with pytest.raises(UserError, match="row 4: speed: "):
        fit_regression(tmp_path, [1, 2], cell)
