"""``update``, ``compare``, ``suggest``, ``info`` and a teacher's table, on generated signals."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import CM2NET_MODEL, CM3T_MODEL, get_executed_steps, run_cli

from cm2ray import Recognizer
from cm2ray.data.manifest_reading import read_manifest
from cm2ray.data.teacher_table import apply_teacher_table
from cm2ray.errors import UserError
from cm2ray.evaluation.acquisition import select_clips
from cm2ray.evaluation.comparison import Outcome, summarize_outcomes
from cm2ray.evaluation.scores import UNSEEN_SCORE, fuse_scores
from cm2ray.model.cm2net.statistics import ClassStatistics
from cm2ray.pipeline.update.steps import CorrectionStep

FREQUENCIES = {"rock": 1, "swing": 2.2, "shake": 5, "buzz": 9}
OLD_LABELS = ["rock", "shake", "swing"]
SENSORS = ("wrist", "ankle")


def write_manifest(directory, name, labels, count, split="train", sensors=SENSORS, labelled=True):
    """``count`` new clips of each label."""
    rng = np.random.default_rng(list(name.encode()))
    times = np.arange(100) / 50
    rows = [["clip_id", "label", "subject", "split", *sensors]]
    for index, label in enumerate(labels * count):
        wave = np.sin(2 * np.pi * FREQUENCIES[label] * rng.uniform(0.9, 1.1) * times + rng.normal())
        for sensor in sensors:
            values = wave[:, None] * rng.uniform(0.5, 1.5, 2) + rng.normal(0, 0.05, (100, 2))
            path = directory / f"{name}{index}_{sensor}.csv"
            np.savetxt(path, np.column_stack([times, values]), "%.3f", ",", header="time,a,b")
        files = [f"{name}{index}_{sensor}.csv" for sensor in sensors]
        rows.append([f"{label}{index}", label * labelled, f"{name}{index % 3}", split, *files])
    (directory / f"{name}.csv").write_text("\n".join(map(",".join, rows)))
    return directory / f"{name}.csv"


def run_json(*arguments):
    result = run_cli(*arguments, "--json")
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def update(base, manifest, output):
    result = run_cli("update", f"base={base}", f"manifest={manifest}", f"output={output}")
    assert result.returncode == 0, result.stderr
    assert "incomplete" not in result.stdout
    return output / "model"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("growth")


@pytest.fixture(scope="module")
def settings(tiny_clip):
    return "laptop", "epochs=40", "calibrate=false", f"text.weights={tiny_clip}"


@pytest.fixture(scope="module")
def base(root, settings):
    manifest = write_manifest(root, "old", OLD_LABELS, 10)
    result = run_cli("continual", *settings, f"manifest={manifest}", f"output={root}/run")
    assert result.returncode == 0, result.stderr
    for path in root.glob("old*.csv"):
        path.unlink()
    return root / "run/model"


@pytest.fixture(scope="module")
def test_manifest(root):
    return write_manifest(root, "test", list(FREQUENCIES), 5, "test")


@pytest.fixture(scope="module")
def updated(root, base):
    return update(base, write_manifest(root, "new", ["buzz"], 5), root / "updated")


@given(st.integers(0, 2**32))
def test_merged_statistics_equal_those_of_all_clips(seed):
    rng = np.random.default_rng(seed)
    features = torch.tensor(rng.normal(size=(30, 4)), dtype=torch.float32)
    classes = torch.tensor(np.concatenate([rng.integers(0, 2, 20), rng.integers(1, 4, 10)]))
    earlier = ClassStatistics.from_features(features[:20], classes[:20], 2).pad_classes(4)
    merged = earlier.merge(ClassStatistics.from_features(features[20:], classes[20:], 4))
    groups = [features[classes == label].numpy() for label in classes.unique()]
    scatter = sum(len(group) * np.cov(group.T, bias=True) for group in groups if len(group) > 1)
    np.testing.assert_allclose(merged.covariance_DD, scatter / (30 - len(groups)), atol=1e-4)
    means = [group.mean(0) for group in groups]
    np.testing.assert_allclose(merged.means_KD[classes.unique()], means, atol=1e-5)


def test_update_adds_a_class_and_keeps_the_scores_of_the_others(root, base, updated, test_manifest):
    metrics = run_json("evaluate", updated, test_manifest)
    assert min(entry["top1"] for entry in metrics.values()) >= 90
    before = Recognizer.load(base).predict(wrist=root / "test0_wrist.csv").scores
    after = Recognizer.load(updated).predict(wrist=root / "test0_wrist.csv").scores
    assert {label: after[label] for label in OLD_LABELS} == pytest.approx(before, abs=1e-6)

    description = run_json("info", updated)
    assert description["classes"] == [*OLD_LABELS, "buzz"]
    assert description["sensors"]["wrist"]["channels"] == ["a", "b"]
    assert [run.get("added_classes") for run in description["lineage"]] == [None, ["buzz"]]


def test_export_has_the_correction(root, updated, tmp_path):
    assert run_cli("export", updated, "--out", tmp_path).returncode == 0
    recognizer = Recognizer.load(updated)
    session = onnxruntime.InferenceSession(tmp_path / "wrist.onnx")
    inputs = recognizer.sample(wrist=root / "test3_wrist.csv")["wrist"][None]
    scores, _ = session.run(None, {session.get_inputs()[0].name: inputs})
    assert scores.argmax() == 3


def test_sensor_without_clips_does_not_vote_against_the_class(root, base, test_manifest, tmp_path):
    manifest = write_manifest(tmp_path, "new", ["buzz"], 5, sensors=["wrist"])
    model = update(base, manifest, tmp_path / "a")
    metrics = run_json("evaluate", model, test_manifest)
    assert metrics["wrist+ankle"]["top1"] >= metrics["wrist"]["top1"] >= 90
    before, after = (
        Recognizer.load(m).predict(ankle=root / "test0_ankle.csv") for m in (base, model)
    )
    assert after.confidence == pytest.approx(before.confidence, abs=1e-4)

    manifest = write_manifest(tmp_path, "later", ["buzz"], 5, sensors=["ankle"])
    model = update(model, manifest, tmp_path / "b")
    assert run_json("evaluate", model, test_manifest)["ankle"]["top1"] >= 90


def test_fusion_gives_an_unseen_class_the_sensors_highest_score():
    knowing = np.array([[0.2, 0.1, 0.6], [np.nan] * 3])
    unknowing = np.array([[0.8, 0, UNSEEN_SCORE]] * 2)
    expected = [[0.5, 0.05, 0.7], [0.8, 0, UNSEEN_SCORE]]
    np.testing.assert_allclose(fuse_scores([knowing, unknowing]), expected)


def test_interrupted_update_keeps_the_base_and_resumes(root, base, updated, tmp_path, monkeypatch):
    contents = {path: path.read_bytes() for path in base.iterdir()}
    arguments = "update", f"base={base}", f"manifest={root}/new.csv", f"output={tmp_path}"
    compute_result = CorrectionStep.compute_result

    def fail_at_ankle(step, results):
        if step.source.sensor == "ankle":
            raise OSError("interrupted")
        return compute_result(step, results)

    with monkeypatch.context() as patch:
        patch.setattr(CorrectionStep, "compute_result", fail_at_ankle)
        assert run_cli(*arguments).returncode == 2
    assert get_executed_steps(run_cli("resume", tmp_path))[0] == "update ankle"
    assert {path: path.read_bytes() for path in base.iterdir()} == contents
    expected_names = sorted(path.name for path in updated.iterdir())
    assert sorted(path.name for path in (tmp_path / "model").iterdir()) == expected_names


def test_model_without_statistics_needs_clips_of_its_classes(root, base, test_manifest, tmp_path):
    model = shutil.copytree(base, tmp_path / "model")
    index = json.loads((model / "model.json").read_text())
    for sensor in index["sensors"]:
        del sensor["statistics"]
    (model / "model.json").write_text(json.dumps(index))
    manifest = write_manifest(tmp_path, "new", ["buzz"], 5)
    result = run_cli("update", f"base={model}", f"manifest={manifest}", f"output={tmp_path}/a")
    assert (result.returncode, "no class statistics" in result.stderr) == (2, True)
    model = update(model, write_manifest(tmp_path, "all", list(FREQUENCIES), 4), tmp_path / "b")
    assert run_json("evaluate", model, test_manifest)["wrist+ankle"]["top1"] >= 90


def test_update_rejects_another_spelling_of_a_class(base, tmp_path):
    manifest = write_manifest(tmp_path, "new", ["rock"], 2)
    manifest.write_text(manifest.read_text().replace(",rock,", ",Rock,"))
    result = run_cli("update", f"base={base}", f"manifest={manifest}", f"output={tmp_path}/a")
    assert (result.returncode, "only by case" in result.stderr) == (2, True)


def test_compare_counts_what_two_score_results_give(base, updated, test_manifest, tmp_path):
    is_correct = []
    for index, model in enumerate((base, updated)):
        run_cli("score", model, test_manifest, "--out", tmp_path / str(index))
        rows = pq.read_table(tmp_path / str(index), columns=["clip_id", "label", "predicted"])
        is_correct.append({r["clip_id"] for r in rows.to_pylist() if r["label"] == r["predicted"]})
    old, new = is_correct
    comparison = run_json("compare", base, updated, test_manifest)
    assert (comparison["fixed"], comparison["regressed"]) == (len(new - old), len(old - new))
    assert {change["clip_id"] for change in comparison["changes"]} == old ^ new
    assert (comparison["old"], comparison["new"]) == (5 * len(old), 5 * len(new))
    assert comparison["by_class"]["buzz"]["fixed"] == 5
    statuses = [
        run_cli("compare", *arguments, test_manifest).returncode
        for arguments in ((base, updated), (updated, base), (updated, base, "--tolerance=30"))
    ]
    assert statuses == [0, 1, 0]


def test_interval_agrees_with_the_normal_approximation():
    pairs = [("a", "a")] * 700 + [("a", "b")] * 50 + [("b", "a")] * 100 + [("b", "c")] * 150
    summary = summarize_outcomes([Outcome(0, "", "", "a", *pair) for pair in pairs])
    half_width = 100 * 1.96 * np.sqrt((0.15 - 0.05**2) / 1000)
    assert summary["interval"] == pytest.approx([5 - half_width, 5 + half_width], abs=0.25)


def test_suggestions_have_the_unknown_class_and_train_once_labelled(base, test_manifest, tmp_path):
    pool = write_manifest(tmp_path, "pool", [*OLD_LABELS * 3, "buzz"], 4, labelled=False)
    (tmp_path / "out").mkdir()
    out = tmp_path / "out/next.csv"
    assert run_cli("suggest", base, pool, "--count", 6, "--out", out).returncode == 0
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert [row["label"] for row in rows] == [""] * 6
    assert any(row["clip_id"].startswith("buzz") for row in rows[:4])
    with open(out, "w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | {"label": row["clip_id"].rstrip("0123456789")} for row in rows)
    model = update(base, out, tmp_path / "run")
    assert run_json("evaluate", model, test_manifest)["wrist+ankle"]["top1"] > 75


def test_selection_omits_duplicates_and_overlaps():
    features = np.array([[1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [-1, -1, -1]])
    needs = np.array([1, 1, 0.9, 0.5, 0.1])
    assert select_clips(needs, features, 5, lambda index: [3] * (index == 2)) == [0, 2, 4]


def test_sensor_learns_from_the_table_that_score_writes(base, settings, test_manifest, tmp_path):
    pairs = write_manifest(tmp_path, "pairs", OLD_LABELS, 10, labelled=False)
    run_cli("score", base, pairs, "--out", tmp_path / "scores")
    paths = f"manifest={pairs}", f"teacher={tmp_path}/scores", f"output={tmp_path}/run"
    result = run_cli("continual", *settings, "modalities=ankle", *paths)
    assert result.returncode == 0, result.stderr
    assert run_json("evaluate", tmp_path / "run/model", test_manifest)["ankle"]["top1"] == 75


@pytest.mark.parametrize(
    "content",
    [
        "clip_id,a,b\nrock1,0.8,0.2\nrock0,0.2,0.8",
        "Predictions\nClip ID;A;B\n\nrock0;20;80\nrock1;80;20\nTotal;100;100",
        "clip_id,note,a,b\nrock0,checked,0.2,0.8\nrock1,,0.8,0.2",
        "file,a,b\nold/m0_wrist.csv,0,1.3863\nm1_wrist.csv,3,1.6137",
        "video,predicted,confidence,a,b\nm0_wrist,b,0.8,0.2,0.8\nm1_wrist,a,0.8,0.8,0.2",
    ],
)
def test_teacher_tables_in_any_form_give_the_same_probabilities(tmp_path, content):
    manifest = read_manifest(str(write_manifest(tmp_path, "m", ["rock"], 2, labelled=False)))
    (tmp_path / "teacher.csv").write_text(content)
    classes, probabilities = apply_teacher_table(str(tmp_path / "teacher.csv"), manifest)
    assert classes == ["a", "b"]
    np.testing.assert_allclose([probabilities[2], probabilities[3]], [[0.2, 0.8], [0.8, 0.2]], 1e-3)


def test_teacher_table_must_cover_each_unlabelled_row(tmp_path):
    manifest = read_manifest(str(write_manifest(tmp_path, "m", ["rock"], 2, labelled=False)))
    (tmp_path / "teacher.csv").write_text("clip_id,a,b\nrock0,1,0")
    with pytest.raises(UserError, match="0 predictions for the manifest's row 3"):
        apply_teacher_table(str(tmp_path / "teacher.csv"), manifest)


@pytest.mark.parametrize("model", [CM2NET_MODEL, CM3T_MODEL])
def test_info_describes_released_models(model):
    index = json.loads((model / "model.json").read_text())
    description = run_json("info", model)
    assert (description["method"], description["format_version"]) == (index["method"], 1)
    assert description["sensors"]["rgb"]["bits"] == 8
    assert "no figures" in run_cli("info", model).stdout
