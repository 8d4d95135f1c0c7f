"""Complete runs: test data does not influence the model, and no finished work is lost."""

import csv
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from support import use_in_process_runtime

import cm2ray
from cm2ray.data import demo
from cm2ray.model.serialization import read_metadata
from cm2ray.report import page
from cm2ray.signals.fingerprints import FileIndex
from cm2ray.signals.video import decode_video


def write_rows(path, rows):
    with path.open("w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_results(directory):
    """The model's files and the metrics, by name."""
    files = [*(directory / "model").iterdir(), directory / "metrics.json"]
    return {file.name: file.read_bytes() for file in files}


def flip_middle_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.fixture(scope="module")
def run(tmp_path_factory, demo_manifest, tiny_clip):
    """A frozen RGB model, trained on subjects t0 to t3. One test clip is black and long."""
    root = tmp_path_factory.mktemp("safety")
    data_directory = shutil.copytree(demo_manifest.parent, root / "data")
    rows = list(csv.DictReader((data_directory / "manifest.csv").open()))
    rows = [row for index, row in enumerate(rows) if index < 24 or row["split"] != "train"]
    for index, row in enumerate(rows):
        row["subject"] = f"t{index // 6}" if row["split"] == "train" else row["split"]
    demo.write_video(
        str(data_directory / rows[-1]["rgb"]), np.zeros((99, 8, 8), np.uint8), 9, "mpeg4", "yuv420p"
    )
    settings = {
        "manifest": write_rows(data_directory / "m.csv", rows),
        "modalities": ["rgb"],
        "output": root / "out",
        "epochs": 10,
        "clip": {"frames": 6, "size": 32},
        "train": {"batch_size": 8, "lr": 3e-3},
        "text": {"weights": str(tiny_clip), "prefix": ""},
        "encoder": {"weights": str(tiny_clip)},
    }
    with use_in_process_runtime():
        metrics = cm2ray.continual("laptop-clip", **settings)
    original = shutil.copytree(root / "out", root / "original")
    return SimpleNamespace(
        settings=settings,
        rows=rows,
        data_directory=data_directory,
        metrics=metrics,
        original=original,
    )


@pytest.fixture
def output_directory(run):
    """The run's output directory, as the first run left it."""
    shutil.rmtree(run.settings["output"])
    return shutil.copytree(run.original, run.settings["output"])


def test_clip_seconds_is_the_median_of_train_alone(run):
    train_files = [run.data_directory / row["rgb"] for row in run.rows if row["split"] == "train"]
    expected = np.median([len(list(decode_video(str(file)))) / 12 for file in train_files])
    assert read_metadata(str(run.original / "model")).clip_seconds == pytest.approx(expected)


def test_run_and_evaluate_both_exclude_a_black_clip(run, cli):
    entry = run.metrics["test"]["rgb"]
    assert (entry["clips"], entry["excluded"]) == (11, 1)
    [exclusion] = json.loads((run.original / "excluded.json").read_text())
    assert exclusion["reason"] == "its frames are blank"
    _, stdout, _ = cli("evaluate", run.original / "model", run.settings["manifest"], "--json")
    assert json.loads(stdout) == run.metrics["test"]


def test_replaced_results_are_archived_and_hold_the_same_weights(run, output_directory):
    fewer_test_rows = write_rows(run.data_directory / "fewer.csv", run.rows[:-6])
    cm2ray.continual("laptop-clip", **run.settings | {"manifest": fewer_test_rows})
    [archive] = (output_directory / "_previous").iterdir()
    assert read_results(archive) == read_results(run.original)
    assert (archive / "report.html").read_bytes() == (run.original / "report.html").read_bytes()
    old, new = (
        read_metadata(str(directory / "model")) for directory in (archive, output_directory)
    )
    assert old.lineage != new.lineage
    assert old.model_dump(exclude={"lineage", "metrics"}) == new.model_dump(
        exclude={"lineage", "metrics"}
    )


def test_rerun_repairs_the_model_directory_and_archives_nothing(run, output_directory):
    for file in (output_directory / "model").glob("*.safetensors"):
        flip_middle_byte(file)
    cm2ray.continual("laptop-clip", **run.settings)
    assert read_results(output_directory) == read_results(run.original)
    assert not (output_directory / "_previous").exists()


def test_file_index_discards_a_fingerprint_with_a_changed_digit(tmp_path):
    recording = tmp_path / "clip.mp4"
    recording.write_bytes(b"frames")
    index_path = tmp_path / "files.json"
    index = FileIndex(str(index_path))
    expected = index.get_fingerprints([str(recording)])
    index.save()
    [fingerprint] = expected.values()
    changed_fingerprint = fingerprint[:-1] + ("1" if fingerprint.endswith("0") else "0")
    index_path.write_text(index_path.read_text().replace(fingerprint, changed_fingerprint, 1))
    assert FileIndex(str(index_path)).get_fingerprints([str(recording)]) == expected


@pytest.mark.parametrize(
    "patterns",
    [
        ["weights/trunk-*", "weights/training-*", "report/*/report.html", "files.json"],
        ["model/*/done.json", "scores/*/scores.npz", "vectors/*/*/*", "clips/*/*/*"],
        ["weights/head-*", "stage/*/done.json"],
    ],
    ids=["weights", "features", "stage"],
)
def test_corrupt_cache_files_are_computed_again(run, output_directory, patterns):
    shutil.rmtree(output_directory / "model")
    for pattern in patterns:
        files = list((output_directory / "cache").glob(pattern))
        assert files
        for file in files:
            flip_middle_byte(file)
    cm2ray.continual("laptop-clip", **run.settings)
    assert read_results(output_directory) == read_results(run.original)
    assert (output_directory / "report.html").read_bytes() == (
        run.original / "report.html"
    ).read_bytes()


def test_model_is_published_when_the_report_fails(run, output_directory, monkeypatch, capsys):
    for directory in ("model", "cache/report"):
        shutil.rmtree(output_directory / directory)
    with monkeypatch.context() as patch:
        patch.setattr(page, "render_files", lambda report: 1 / 0)
        cm2ray.continual("laptop-clip", **run.settings)
    assert read_results(output_directory) == read_results(run.original)
    assert "its report is incomplete" in capsys.readouterr().out
    assert (output_directory / "predictions.csv").exists()
    cm2ray.continual("laptop-clip", **run.settings)
    assert (output_directory / "report.html").exists()


def test_new_sensor_starts_from_the_same_weights_and_tests_on_new_subjects(
    run, tiny_clip, tmp_path, capsys
):
    rows = [row | {"label": ""} if row["split"] == "train" else row for row in run.rows]
    for index, row in enumerate(rows):
        if row["subject"] == "t3":
            rows[index] = run.rows[index] | {"split": "test"}
    moved_weights = shutil.copytree(tiny_clip, tmp_path / "moved")
    settings = run.settings | {
        "base": run.original / "model",
        "manifest": write_rows(run.data_directory / "pairs.csv", rows),
        "modalities": ["ir"],
        "output": tmp_path / "out",
        "encoder": {"weights": str(moved_weights)},
    }
    metrics = cm2ray.continual("laptop-clip", **settings)
    assert "6 test clip(s) are excluded, because the base" in capsys.readouterr().out
    assert metrics["test"]["ir"]["clips"] == 12
    assert len(read_metadata(str(tmp_path / "out/model")).training_records) == 2
    # The same weights under another path start the sensor from the base's readout too.
    from_first_path = settings | {"encoder": run.settings["encoder"]}
    assert cm2ray.continual("laptop-clip", **from_first_path) == metrics


def test_collapsed_student_fails_and_writes_no_model(run, tmp_path):
    frames = np.stack(
        [frame.to_ndarray() for frame in decode_video(str(run.data_directory / run.rows[0]["ir"]))]
    )
    rows = []
    for index, row in enumerate(run.rows[:12]):
        # The files differ in their frame rate alone, so the sensor sees one clip in all rows.
        demo.write_video(str(tmp_path / f"{index}.mkv"), frames, 10 + index, "ffv1", "gray")
        rows.append({"split": "train", "rgb": row["rgb"], "ir": tmp_path / f"{index}.mkv"})
    settings = run.settings | {
        "base": run.original / "model",
        "manifest": write_rows(run.data_directory / "constant.csv", rows),
        "modalities": ["ir"],
        "output": tmp_path / "out",
        "epochs": 1,
    }
    with pytest.raises(cm2ray.UserError, match=r"Training ir collapsed: it predicts .* 12 of 12"):
        cm2ray.continual("laptop-clip", **settings)
    assert not (tmp_path / "out/model").exists()
