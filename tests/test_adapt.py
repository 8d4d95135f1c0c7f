"""Complete CM3T runs. The recipes get a small network and a short schedule."""

import csv
import json
import shutil

import downloads
import numpy as np
import pytest
from safetensors.torch import load_file
from support import run_cli, use_in_process_runtime

import cm2ray
from cm2ray.config import load_settings
from cm2ray.model.serialization import read_metadata
from cm2ray.pipeline.run import run_ablation

SMALL_RUN = {
    "backbone": {"weights": "random", "width": 16, "drop_path": 0, "head_dropout": 0},
    "clip": {"frames": 4, "size": 32},
    "train": {"batch_size": 8, "lr": 4e-3},
    "augment": {"brightness": 0},
    "epochs": 8,
}


def train_recipe(recipe, root, extractors, sides, **overrides):
    """Import a generated download, and train on it. ``sides`` has each side's extractor kind."""
    getattr(downloads, f"write_{recipe}")(root / "download")
    result = run_cli("import", recipe, root / "download", "--out", root / "m.csv")
    assert result.returncode == 0, result.stderr
    side_settings = {
        name: {"weights": str(extractors / kind), "stages": [1, 4]} for name, kind in sides.items()
    }
    paths = {"manifest": root / "m.csv", "output": root / "out"}
    return cm2ray.adapt(recipe, **SMALL_RUN | overrides | paths, sides=side_settings)


def evaluate_model(cli, model, manifest, split):
    """The metrics of ``cm2ray evaluate``, with a tolerance for its different batch sizes."""
    status, output, errors = cli("evaluate", model, manifest, "--split", split, "--json")
    assert status == 0, errors
    return {name: pytest.approx(entry, rel=1e-3) for name, entry in json.loads(output).items()}


def predict_clip(cli, model, *files):
    return json.loads(cli("predict", model, *files, "--json")[1])


@pytest.fixture(scope="module")
def epic_run(tmp_path_factory, tiny_extractors):
    root = tmp_path_factory.mktemp("epic")
    with use_in_process_runtime():
        metrics = train_recipe("epic100", root, tiny_extractors, {"audio": "audio", "flow": "flow"})
    return root, metrics


def test_epic_learns_verbs_from_video_and_nouns_from_audio(epic_run, cli, tmp_path):
    root, metrics = epic_run
    assert list(metrics) == ["train", "val"]
    assert list(metrics["val"]) == ["rgb", "rgb+audio", "rgb+flow", "rgb+audio+flow"]
    fused_metrics = metrics["val"]["rgb+audio+flow"]
    video_metrics = metrics["val"]["rgb"]
    assert (fused_metrics["action_top1"], video_metrics["noun_top1"]) == (100, 50)
    assert (fused_metrics["tail_action_clips"], fused_metrics["unseen_clips"]) == (6, 4)
    model = shutil.copytree(root / "out/model", tmp_path / "moved")
    assert evaluate_model(cli, model, root / "m.csv", "val") == metrics["val"]

    prediction = predict_clip(
        cli, model, f"rgb={downloads.write_recording(tmp_path / 'a.mp4', [190], [2300])}"
    )
    assert prediction["label"] == "put pan:frying"
    heads = prediction["heads"]
    expected_probability = heads["verb"]["put"] * heads["noun"]["pan:frying"]
    assert prediction["probabilities"]["put pan:frying"] == pytest.approx(expected_probability)
    silent_video = downloads.write_recording(tmp_path / "silent.mp4", [60])
    assert "without audio" in cli("predict", model, f"rgb={silent_video}")[2]
    assert cli("predict", model, f"audio={silent_video}")[0] == 2

    with (root / "out/predictions.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    test_verbs = [
        row["predicted_verb"]
        for row in rows
        if (row["split"], row["sensors"]) == ("test", "rgb+audio+flow")
    ]
    assert test_verbs == ["put", "take"] * 2
    assert "Tail action top-1" in (root / "out/report.html").read_text()


def test_udiva_learns_traits_with_audio_carried_over_from_epic(
    epic_run, cli, tmp_path, tiny_extractors
):
    epic_root, _ = epic_run
    base = epic_root / "out/model"
    metrics = train_recipe(
        "udiva",
        tmp_path,
        tiny_extractors,
        {"transcript": "text"},
        base=base,
        carry=True,
        backbone=SMALL_RUN["backbone"] | {"window": [4, 7, 7]},
        epochs=15,
    )
    entry = metrics["test"]["rgb+audio+transcript"]
    assert (entry["clips"], entry["subjects"], entry["baseline_mse"]) == (6, 2, (4 + 0.25) / 2)
    assert entry["mse"] < 0.5 * entry["baseline_mse"]
    model = tmp_path / "out/model"
    assert evaluate_model(cli, model, tmp_path / "m.csv", "test") == metrics["test"]

    base_weights, new_weights = (
        load_file(directory / read_metadata(str(directory)).sides["audio"].plugins.name)
        for directory in (base, model)
    )
    changed_keys = [key for key in base_weights if not base_weights[key].equal(new_weights[key])]
    assert {key.rpartition(".")[2] for key in changed_keys} == {"mean", "std", "spread"}
    added_keys = new_weights.keys() - base_weights.keys()
    assert all(".adapter." in key and new_weights[key].any() for key in added_keys)

    video = downloads.write_recording(tmp_path / "a.mp4", [225] * 5, [400] * 5)
    files = f"rgb={video}", f"transcript={next(tmp_path.rglob('009004_talk.srt'))}"
    assert "Add transcript_speaker=" in cli("predict", model, *files)[2]
    values = predict_clip(cli, model, *files, "transcript_speaker=PART.1")["values"]
    assert values["openmindedness"] > 0 > values["agreeableness"]


@pytest.mark.parametrize(
    "distribution",
    [
        pytest.param({}, id="one process"),
        pytest.param(
            {"workers": 2, "zero": 3},
            id="two ZeRO 3 workers",
            marks=[pytest.mark.cluster, pytest.mark.slow],
        ),
    ],
)
def test_mpiigi_learns_several_labels_per_clip(cli, tmp_path, tiny_extractors, distribution):
    overrides = {"epochs": 10, "decode": "device"} | distribution
    metrics = train_recipe("mpiigi", tmp_path, tiny_extractors, {"flow": "flow"}, **overrides)
    assert metrics["val"]["rgb+flow"]["map"] == 100
    assert evaluate_model(cli, tmp_path / "out/model", tmp_path / "m.csv", "val") == metrics["val"]
    prediction = predict_clip(
        cli, tmp_path / "out/model", f"rgb={tmp_path / 'download/clips_val/00002-video.mp4'}"
    )
    assert sorted(prediction["labels"]) == ["legs_crossed", "settle"]
    assert len(prediction["probabilities"]) == 14


@pytest.fixture(scope="module")
def imu_data(tmp_path_factory):
    """Four classes. The video separates two pairs of them, and ``imu`` each pair's classes."""
    root = tmp_path_factory.mktemp("imu")
    rng = np.random.default_rng(0)
    rows = []
    for index, split in enumerate(["train"] * 32 + ["val"] * 8 + ["test"] * 8):
        downloads.write_recording(root / f"{index}.mp4", [50 + 120 * (index % 2) + index])
        np.save(root / f"{index}.npy", rng.normal(index // 2 % 2, 0.2, (5 + index, 3)))
        imu_file = "" if index == 5 else f"{index}.npy"
        rows.append(["abcd"[index % 4], split, f"{index}.mp4", imu_file])
    downloads.write_table(root / "m.csv", ("label", "split", "rgb", "imu"), *rows)
    return root


def test_added_side_leaves_base_predictions_unchanged(imu_data, cli, tmp_path):
    base_model, extended_model = tmp_path / "a/model", tmp_path / "b/model"
    overrides = SMALL_RUN | {"manifest": imu_data / "m.csv", "cache": imu_data / "cache"}
    before = cm2ray.adapt(**overrides, output=tmp_path / "a")
    overrides |= {"base": base_model, "modalities": ["imu"], "output": tmp_path / "b"}
    after = cm2ray.adapt(**overrides | {"clip": {"frames": 2}})
    assert after["test"]["rgb"] == before["test"]["rgb"]
    assert (after["test"]["rgb"]["top1"], after["test"]["rgb+imu"]["top1"]) == (50, 100)
    assert evaluate_model(cli, extended_model, imu_data / "m.csv", "test") == after["test"]
    assert read_metadata(str(base_model)).files < read_metadata(str(extended_model)).files
    base, extended = map(cm2ray.Recognizer.load, (base_model, extended_model))
    video = imu_data / "47.mp4"
    assert base.predict(rgb=video) == extended.predict(rgb=video)
    assert extended.predict(rgb=video, imu=np.ones((9, 3))).label == "d"
    with pytest.raises(cm2ray.UserError, match="4 features a step, where 3"):
        extended.predict(rgb=video, imu=np.ones((9, 4)))
    assert "rgb alone" in (tmp_path / "b/report.html").read_text()

    np.save(imu_data / "wide.npy", np.ones((9, 4)))
    table = (imu_data / "m.csv").read_text().replace("47.npy", "wide.npy")
    (imu_data / "wide.csv").write_text(table)
    overrides["manifest"] = imu_data / "wide.csv"
    with pytest.raises(cm2ray.UserError, match=r"row 49: imu: .*wide.npy: it has 4 features"):
        cm2ray.adapt(**overrides)
    metrics = cm2ray.adapt(**overrides, unreadable="exclude")
    assert metrics["test"]["rgb+imu"]["excluded"] == 1
    assert len(list((imu_data / "cache/adapt").iterdir())) == 2


def test_adapt_and_evaluate_accept_verbs_that_differ_only_by_case(imu_data, cli, tmp_path):
    with (imu_data / "m.csv").open() as file:
        clips = list(csv.DictReader(file))
    # The verbs are in `label`, which is the column that CM²-Net's stricter check reads.
    targets = {"a": ("put", "pan"), "b": ("Put", "pan"), "c": ("put", "cup"), "d": ("Put", "cup")}
    rows = [[*targets[clip["label"]], clip["split"], imu_data / clip["rgb"]] for clip in clips]
    manifest = tmp_path / "m.csv"
    downloads.write_table(manifest, ("label", "noun", "split", "rgb"), *rows)
    overrides = {"epochs": 1, "task": {"kind": "verb_noun", "columns": ["label", "noun"]}}
    metrics = cm2ray.adapt(**SMALL_RUN | overrides, manifest=manifest, output=tmp_path / "out")
    model = tmp_path / "out/model"
    assert sorted(read_metadata(str(model)).task.classes[0]) == ["Put", "put"]
    assert evaluate_model(cli, model, manifest, "test") == metrics["test"]


def test_search_takes_first_trial_from_cache_of_adapt(imu_data, tmp_path, monkeypatch):
    # Tune would only list the trial, and needs Ray for that.
    monkeypatch.setattr("cm2ray.pipeline.search.controller.StageSearch._run_tuner", lambda _: None)
    overrides = SMALL_RUN | {"manifest": imu_data / "m.csv", "output": tmp_path, "epochs": 1}
    metrics = cm2ray.adapt(**overrides)
    assert cm2ray.search("cm3t-laptop", **overrides, search={"trials": 1}) == metrics
    [stage] = json.loads((tmp_path / "search.json").read_text())
    [trial] = stage["trials"]
    assert list(trial["values"]) == [f"adapters.ratio.{number}" for number in (1, 2, 3, 4)]
    assert (trial["state"], len(trial["history"])) == ("finished", 1)
    assert [path.name for path in (tmp_path / "cache/adapt").iterdir()] == [trial["key"]]


def test_ablate_writes_tables_of_cm3t_supplement(imu_data, tmp_path):
    overrides = {
        "manifest": imu_data / "m.csv",
        "output": tmp_path,
        "epochs": 1,
        "ablate.seeds": 1,
        "sides.imu.stages": [3, 4],
    }
    tables = run_ablation(load_settings("cm3t-laptop", SMALL_RUN | overrides))["tables"]
    rows = {row["variant"]: row for table in tables.values() for row in table}
    assert len(rows) == 11
    assert len(list((tmp_path / "cache/adapt").iterdir())) == 9
    variants_by_size = [
        "the head alone",
        "scaled parallel adapters",
        "plug-ins",
        "no imu in stage 4",
        "all stages",
    ]
    parameter_counts = [rows[name]["parameters"] for name in variants_by_size]
    assert parameter_counts == sorted(set(parameter_counts))
    # Four outputs of the pooled feature, and of two steps of 7 x 7 tokens of stage 2.
    assert parameter_counts[0] == 4 * (128 + 1) + 4 * (2 * 49 * 32 + 1)
    model_metrics = json.loads((tmp_path / "metrics.json").read_text())["test"]["rgb+imu"]
    assert rows["all stages"]["top1"]["runs"] == [model_metrics["top1"]]
    assert "no imu in stage 3" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["modalities=[rgb,gaze]"], "no column for 'gaze'"),
        (["sides.imo.steps=4", "modalities=[rgb,imu]"], "Did you mean 'imu'"),
        (["task.columns=[lable]"], "no column 'lable'. Did you mean 'label'"),
        (["loss.epsilon=1"], "loss is no setting of `cm2ray adapt`"),
        (["carry=true"], "add base=MODEL"),
        (["base=MODEL"], "is a model of `cm2ray continual`"),
        (["backbone.weights=nowhere.pth"], "backbone.weights: "),
    ],
)
def test_adapt_rejects_invalid_settings_before_writing_output(
    imu_data, model, tmp_path, cli, arguments, message
):
    arguments = [argument.replace("MODEL", str(model)) for argument in arguments]
    status, _, errors = cli(
        "adapt", f"manifest={imu_data / 'm.csv'}", f"output={tmp_path}", *arguments
    )
    assert status == 2 and message in errors
    assert not list(tmp_path.iterdir())
