"""Tables and audio as sensors of CM²-Net, through the commands and the Python interface."""

import json

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
from sensor_fixtures import HEADER, LABELS, SECONDS, render_audio, write_table, write_wave
from support import CM2NET_MODEL, ROOT, get_executed_steps, run_cli, run_job, upload

from cm2ray import Recognizer
from cm2ray.data import demo
from cm2ray.errors import UserError


@pytest.fixture(scope="module")
def manifest(sensor_manifest):
    return sensor_manifest


@pytest.fixture(scope="module")
def arguments(sensor_arguments):
    return sensor_arguments


@pytest.fixture(scope="module")
def output(sensor_output):
    return sensor_output


@pytest.fixture(scope="module")
def recognizer(output):
    return Recognizer.load(output / "model")


@pytest.fixture
def samples():
    return demo.render_wristband("moving_up", SECONDS, np.random.default_rng(1))


def test_both_sensors_learn_and_are_calibrated_without_val(output, recognizer):
    metrics = json.loads((output / "metrics.json").read_text())
    assert set(metrics) == {"train", "test"}
    subsets = {"wrist", "mic", "wrist+mic"}
    assert {name: entry["top1"] for name, entry in metrics["test"].items()} == dict.fromkeys(
        subsets, 100
    )
    metadata = recognizer.model.metadata
    assert set(metadata.temperatures) == set(metadata.windows.thresholds) == subsets


def test_repeated_and_resumed_runs_keep_the_series_settings(manifest, arguments, output):
    result = run_cli("continual", *arguments, f"manifest={manifest}", f"output={output}")
    assert get_executed_steps(result) == []
    assert get_executed_steps(run_cli("continual", output / "settings.yaml")) == []


def test_changed_channel_order_and_extra_channel_give_the_same_prediction(
    recognizer, samples, tmp_path
):
    expected = recognizer.predict(wrist=write_table(tmp_path / "a.csv", samples))
    assert (expected.label, expected.calibrated, expected.notes) == ("moving_up", True, [])
    columns = np.column_stack([samples[:, [3, 0, 2, 1]], samples[:, 1] + 900])
    header = ["Acc Z [g]", "Time [ms]", "Acc Y [g]", "Acc X [g]", "pressure"]
    assert recognizer.predict(wrist=write_table(tmp_path / "b.csv", columns, header)) == expected
    assert recognizer.predict(wrist=samples[:, 1:]).label == "moving_up"


@pytest.mark.parametrize(
    ("factor", "header", "message"),
    [
        (1, [*HEADER[:3], "pressure"], r"lacks the channel\(s\) acc_z"),
        (9.81, [name.replace("(g)", "(m/s^2)") for name in HEADER], "g is expected"),
        (9.81, ["time (ms)", "acc_x", "acc_y", "acc_z"], "unit is the same"),
        (0.001, HEADER, "unit is the same"),
    ],
)
def test_missing_channel_or_other_unit_is_rejected(
    recognizer, samples, tmp_path, factor, header, message
):
    samples[:, 1:] *= factor
    with pytest.raises(UserError, match=message):
        recognizer.predict(wrist=write_table(tmp_path / "a.csv", samples, header))


def test_stuck_and_silent_sensors_are_left_out(recognizer, samples):
    audio = render_audio("moving_left", 48_000, np.random.default_rng(0))
    stuck = np.tile(samples[0, 1:], (60, 1))
    prediction = recognizer.predict(wrist=stuck, mic=audio, mic_sample_rate=48_000)
    assert (prediction.label, prediction.modalities) == ("moving_left", ["mic"])
    assert prediction.notes == ["wrist is not used, because its values do not change."]
    prediction = recognizer.predict(wrist=samples[:, 1:], mic=0 * audio, mic_sample_rate=48_000)
    assert (prediction.label, prediction.modalities) == ("moving_up", ["wrist"])
    with pytest.raises(UserError, match="sample rate"):
        recognizer.predict(mic=audio)


def render_recording(sample_rate):
    rng = np.random.default_rng(2)
    parts = [demo.render_wristband(label, SECONDS, rng) for label in LABELS]
    for index, part in enumerate(parts):
        part[:, 0] += 1000 * SECONDS * index
    audio = [render_audio(label, sample_rate, rng) for label in LABELS]
    return np.concatenate(parts), np.concatenate(audio)


def test_timeline_finds_each_action_of_a_recording(output, tmp_path):
    samples, audio = render_recording(16_000)
    files = [
        f"wrist={write_table(tmp_path / 'a.csv', samples)}",
        f"mic={write_wave(tmp_path / 'a.wav', audio)}",
    ]
    options = "--timeline", "--json", "--window", SECONDS, "--step", SECONDS, "--threshold", 0
    result = run_cli("predict", output / "model", *files, *options)
    segments = json.loads(result.stdout)["segments"]
    assert [segment["label"] for segment in segments] == LABELS
    assert [segment["end"] for segment in segments] == pytest.approx([1.2, 2.4, 3.6], abs=0.05)


@pytest.mark.parametrize("sensor", ["wrist", "mic"])
def test_stream_predicts_each_action(recognizer, sensor):
    samples, audio = render_recording(44_100)
    stream = recognizer.stream(SECONDS, SECONDS, 0, mic_sample_rate=44_100)
    if sensor == "mic":
        pushes = [(index / 50, block) for index, block in enumerate(audio.reshape(-1, 882))]
    else:
        named_samples = [dict(zip(HEADER[:0:-1], row[:0:-1], strict=True)) for row in samples]
        pushes = list(zip(samples[:, 0] / 1000, named_samples, strict=True))
    predictions = [stream.push(seconds, **{sensor: value}) for seconds, value in pushes]
    predictions.append(stream.push(3 * SECONDS + 0.01))
    assert [prediction.label for prediction in predictions if prediction] == LABELS


def test_stream_survives_another_unit_and_says_so(recognizer, samples):
    stream = recognizer.stream(window=1)
    predictions = [stream.push(row[0] / 1000, wrist=9.81 * row[1:]) for row in samples]
    [prediction] = filter(None, predictions)
    assert prediction.label == recognizer.unknown_label
    assert "unit is the same" in prediction.notes[0]


def test_exported_graph_gives_the_scores_of_the_model(sensor_export, recognizer, samples):
    index = json.loads((sensor_export / "export.json").read_text())
    assert index["sensors"]["wrist"]["channels"] == ["acc_x", "acc_y", "acc_z"]
    inputs = recognizer.sample(wrist=samples[:, 1:])["wrist"]
    session = onnxruntime.InferenceSession(sensor_export / "wrist.onnx")
    [scores], _ = session.run(None, {"series": inputs[None]})
    expected = recognizer.predict(wrist=samples[:, 1:]).scores
    assert dict(zip(index["labels"], scores, strict=True)) == pytest.approx(expected, abs=1e-4)


def test_score_takes_a_directory_for_each_sensor(output, samples, tmp_path):
    write_table(tmp_path / "wrist/a.csv", samples)
    write_table(tmp_path / "notes.csv", samples)
    (tmp_path / "mic").mkdir()
    for name, label in (("a", "moving_up"), ("b", "moving_left")):
        audio = render_audio(label, 16_000, np.random.default_rng(0))
        write_wave(tmp_path / f"mic/{name}.wav", audio)
    result = run_cli("score", output / "model", tmp_path, "--out", tmp_path / "scores")
    assert "such as notes.csv, are not scored" in result.stdout + result.stderr
    table = pq.read_table(tmp_path / "scores", columns=["sensors", "predicted"])
    assert table.to_pydict()["predicted"] == ["moving_up", "moving_left"]


def test_training_clip_without_a_channel_stops_the_run(manifest, arguments, samples, tmp_path):
    upload(manifest.parent, str(tmp_path / "data"))
    write_table(tmp_path / "data/3.csv", samples[:, :3], HEADER[:3])
    locations = f"manifest={tmp_path}/data/manifest.csv", f"output={tmp_path}/output"
    result = run_cli("continual", *arguments, *locations)
    assert result.returncode == 2
    assert f"row 5: wrist: {tmp_path}/data/3.csv: it lacks the channel(s) acc_z" in result.stderr


def test_wristband_learns_from_a_released_video_model_without_labels(tmp_path):
    manifest = demo.generate_dataset(str(tmp_path / "data"), {"test": 3}, pairs_per_class=8)
    locations = f"base={CM2NET_MODEL}", f"manifest={manifest}", f"output={tmp_path}/output"
    result = run_cli("continual", "laptop", *locations, "modalities=wristband", "train.steps=120")
    assert result.returncode == 0, result.stderr
    metrics = json.loads((tmp_path / "output/metrics.json").read_text())["test"]
    assert metrics["wristband"]["top1"] >= metrics["rgb"]["top1"] - 12 > 50
    clip = np.load(ROOT / "tests/released/1/clip.npz")
    frames = {"rgb": clip["rgb"], "depth": clip["depth"]}
    expected = Recognizer.load(CM2NET_MODEL).predict(**frames)
    assert Recognizer.load(tmp_path / "output/model").predict(**frames) == expected


@pytest.mark.cluster
@pytest.mark.slow
def test_series_train_from_s3_on_two_workers_under_zero(manifest, arguments, bucket):
    upload(manifest.parent, f"{bucket}/data")
    locations = f"manifest={bucket}/data/manifest.csv", f"output={bucket}/output"
    options = "modalities=wrist", "workers=2", "zero=3", "train.steps=60", "calibrate=false"
    result = run_job("continual", *arguments, *locations, *options)
    assert result.returncode == 0, result.stderr
    recognizer = Recognizer.load(f"{bucket}/output/model")
    labels = [recognizer.predict(wrist=f"{bucket}/data/{n}.csv").label for n in (57, 58, 59)]
    assert labels == LABELS
