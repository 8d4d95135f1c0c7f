"""From uncut recordings to events, through the commands and the Python interface."""

import json
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import CM2NET_MODEL, get_executed_steps, run_cli, run_job, write_action_recording

from cm2ray import Recognizer
from cm2ray.data.manifest_reading import read_manifest
from cm2ray.data.settings import AnnotationSettings
from cm2ray.data.synchronization.alignment import align_manifest
from cm2ray.data.timing import Annotation
from cm2ray.data.windows import cut_windows
from cm2ray.model.serialization import read_metadata

SAMPLE_RATE = 25
SECONDS = 60
FREQUENCIES = {"shake": 3.0, "swing": 1.2}


class Recording(NamedTuple):
    annotations: list[Annotation]
    wrist: np.ndarray
    ankle: np.ndarray


def render_recording(seed):
    """Movements of two frequencies with rest between them, as two sensors measure them."""
    rng = np.random.default_rng(seed)
    times = np.arange(SECONDS * SAMPLE_RATE) / SAMPLE_RATE
    movement = np.zeros(len(times))
    annotations = []
    start = rng.uniform(2, 4)
    while start < SECONDS - 7:
        label = str(rng.choice(list(FREQUENCIES)))
        end = start + rng.uniform(2, 4)
        is_active = (times >= start) & (times < end)
        movement[is_active] = np.sin(2 * np.pi * FREQUENCIES[label] * times[is_active])
        annotations.append(Annotation(round(start, 2), round(end, 2), label))
        start = end + rng.uniform(2, 5)
    wrist, ankle = (
        np.column_stack([times, movement[:, None] * gains + rng.normal(0, 0.03, (len(times), 2))])
        for gains in ([1, 0.5], [-0.3, 2])
    )
    return Recording(annotations, wrist, ankle)


def write_recording(directory, seed, ankle_offset=0):
    annotations, wrist, ankle = render_recording(seed)
    if ankle_offset:
        ankle[:, 1:] = np.roll(ankle[:, 1:], ankle_offset * SAMPLE_RATE, 0)
    for name, samples in (("wrist", wrist), ("ankle", ankle)):
        np.savetxt(directory / f"{name}{seed}.csv", samples, "%.3f", ",", header="time,a,b")
    lines = ["start,end,label", *(",".join(map(str, event)) for event in annotations)]
    (directory / f"events{seed}.csv").write_text("\n".join(lines))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Annotated recordings of the wrist, and unlabelled pairs whose ankle's clock is 4 s off."""
    directory = tmp_path_factory.mktemp("recordings")
    header = "subject,split,annotations,wrist,ankle"
    annotated, pairs = [header], [header]
    for seed, split in enumerate(["train", "train", "train", "val", "test"]):
        write_recording(directory, seed)
        annotated.append(f"s{seed},{split},events{seed}.csv,wrist{seed}.csv,ankle{seed}.csv")
    for seed in (5, 6):
        write_recording(directory, seed, ankle_offset=4)
        pairs.append(f"s{seed},train,,wrist{seed}.csv,ankle{seed}.csv")
    (directory / "annotated.csv").write_text("\n".join(annotated))
    (directory / "pairs.csv").write_text("\n".join([*pairs, annotated[-1]]))
    return directory


@pytest.fixture(scope="module")
def arguments(data, tiny_clip, tmp_path_factory):
    output = tmp_path_factory.mktemp("events")
    settings = f"manifest={data}/annotated.csv", f"text.weights={tiny_clip}", f"output={output}"
    return "continual", "laptop", "modalities=wrist", "epochs=6", *settings


@pytest.fixture(scope="module")
def output(arguments, tmp_path_factory):
    result = run_cli(*arguments)
    assert result.returncode == 0, result.stderr
    assert "val event F1" in result.stdout
    return tmp_path_factory.getbasetemp() / arguments[-1].rpartition("/")[2]


def assert_events_match(events, annotations, tolerance=0.5):
    assert [event[2] for event in events] == [label for _, _, label in annotations]
    expected = [annotation[:2] for annotation in annotations]
    np.testing.assert_allclose([event[:2] for event in events], expected, atol=tolerance)


@pytest.mark.parametrize("gaps", ["background", "ignore"])
def test_window_takes_the_label_at_its_middle_on_each_sensors_clock(data, tmp_path, gaps):
    (tmp_path / "events.csv").write_text("start,end,label\n2,5,a\n5,9,b\n")
    (tmp_path / "m.csv").write_text(
        "split,annotations,wrist,ankle,ankle_offset,ankle_drift\n"
        f"train,events.csv,{data}/wrist0.csv,{data}/ankle0.csv,-3,0.001\n"
    )
    settings = AnnotationSettings(gaps, window=2, step=1)
    clips = cut_windows(read_manifest(str(tmp_path / "m.csv")), settings).clips
    gap = "background" if gaps == "background" else ""
    assert [clip.label for clip in clips[:10]] == [gap, *"aaabbbb", gap, gap]
    assert [clip.is_ignored for clip in clips[:2]] == [gaps == "ignore", False]
    assert {clip.manifest_row for clip in clips} == {2}
    assert list(clips[1].sources) == ["wrist"]
    assert clips[10].sources["ankle"].span[:2] == pytest.approx((7.01, 9.012))
    # The ankle's file ends later on the reference clock.
    assert list(clips[-1].sources) == ["ankle"]


def test_training_and_evaluate_give_the_same_event_figures(data, output):
    entry = json.loads((output / "metrics.json").read_text())["test"]["wrist"]
    assert (entry["events"]["f1"], entry["events"]["false_positives_per_hour"]) == (100, 0)
    assert list(entry["events_by_class"]) == list(FREQUENCIES)
    assert entry["events_by_subject"] == {"s4": entry["events"]}
    result = run_cli("evaluate", output / "model", data / "annotated.csv", "--json")
    assert json.loads(result.stdout)["wrist"]["events"] == pytest.approx(entry["events"], abs=0.02)
    assert "Event F1 on test" in (output / "report.html").read_text()


def test_rerun_repeats_only_what_a_changed_test_annotation_affects(data, arguments, output):
    assert get_executed_steps(run_cli(*arguments)) == []
    path = data / "events4.csv"
    original = path.read_text()
    path.write_text(original + "\n59.9,59.95,shake")
    steps = get_executed_steps(run_cli(*arguments))
    path.write_text(original)
    assert steps == ["calibrate and measure", "write the report"]


def test_predict_stream_and_score_give_the_annotated_events(data, output, tmp_path):
    annotations, wrist, _ = render_recording(4)
    result = run_cli("predict", output / "model", f"wrist={data}/wrist4.csv", "--events", "--json")
    [(key, entries)] = json.loads(result.stdout).items()
    assert (key, list(entries[0])) == ("events", ["start", "end", "label", "confidence"])
    events = [tuple(entry.values()) for entry in entries]
    assert_events_match(events, annotations)

    stream = Recognizer.load(output / "model").stream()
    streamed = []
    for seconds, *values in wrist.round(3):
        stream.push(100 + seconds, wrist=values)
        for start, end, label, _ in stream.take_events():
            assert 100 + seconds - end <= stream.max_event_delay
            streamed.append((start - 100, end - 100, label))
    assert stream.finish_events() == []
    assert_events_match(streamed, [event[:3] for event in events], tolerance=0.1)

    (tmp_path / "m.csv").write_text(f"wrist\n{data}/wrist4.csv\n")
    run_cli("score", output / "model", tmp_path / "m.csv", "--events", "--out", tmp_path / "out")
    table = pq.read_table(tmp_path / "out", columns=["start", "end", "predicted", "confidence"])
    assert [tuple(row.values()) for row in table.to_pylist()] == events


def test_sensor_learns_from_uncut_pairs_whose_clock_is_off(data, output, tmp_path):
    settings = f"base={output}/model", f"manifest={data}/pairs.csv", f"output={tmp_path}"
    result = run_cli("continual", "laptop", "epochs=8", *settings)
    assert result.returncode == 0, result.stderr
    assert "ankle" in result.stdout and "offset" in result.stdout
    recognizer = Recognizer.load(tmp_path / "model")
    events = recognizer.events(ankle=data / "ankle4.csv").segments
    assert_events_match(events, render_recording(4).annotations, tolerance=0.7)
    expected = Recognizer.load(output / "model").events(wrist=data / "wrist4.csv")
    assert recognizer.events(wrist=data / "wrist4.csv") == expected


@pytest.mark.cluster
@pytest.mark.slow
def test_search_on_two_workers_scores_trials_by_event_f1(arguments, tmp_path):
    options = "search.trials=2", "workers=2", "zero=3", f"output={tmp_path}"
    result = run_job("search", *arguments[1:], *options)
    assert result.returncode == 0, result.stderr
    metrics = json.loads((tmp_path / "metrics.json").read_text())["val"]["wrist"]
    assert metrics["top1"] < metrics["events"]["f1"] == 100
    assert "val 100.0%" in result.stdout


def test_score_applies_offsets_and_drifts(output, tmp_path):
    annotations, wrist, _ = render_recording(4)
    wrist[:, 0] = 1.01 * wrist[:, 0] - 3
    np.savetxt(tmp_path / "a.csv", wrist[wrist[:, 0] >= 0], "%.3f", ",", header="time,a,b")
    (tmp_path / "m.csv").write_text("wrist,wrist_offset,wrist_drift\na.csv,-3,0.01\n")
    run_cli("score", output / "model", tmp_path / "m.csv", "--events", "--out", tmp_path / "out")
    table = pq.read_table(tmp_path / "out", columns=["start", "end", "predicted"])
    events = [tuple(row.values()) for row in table.to_pylist()]
    assert_events_match(events[1:], annotations[1:])


@pytest.mark.parametrize("setting", ["annotations.window=1", "annotations.gaps=ignore"])
def test_later_sensor_must_keep_the_layout_of_the_base(data, output, tmp_path, setting):
    paths = f"base={output}/model", f"manifest={data}/annotated.csv", f"output={tmp_path}"
    result = run_cli("continual", "laptop", *paths, setting)
    assert result.returncode == 2
    assert f"{setting.partition('=')[0]} must be the base's" in result.stderr


def test_clock_is_compared_with_a_first_sensor_that_is_not_selected(data, tmp_path):
    files = ",".join(f"{data}/{name}5.csv" for name in ("events", "wrist", "ankle"))
    (tmp_path / "m.csv").write_text(f"split,annotations,wrist,ankle\ntrain,{files}\n")
    manifest = read_manifest(str(tmp_path / "m.csv"), ["ankle"])
    assert align_manifest(manifest, lambda: None) == []
    assert manifest.clips[0].clocks["ankle"].offset == pytest.approx(4, abs=0.1)


def test_test_annotations_do_not_set_the_window(data, tmp_path):
    rows = [
        "label,split,start,end,annotations,wrist",
        f"shake,train,0,1.5,,{data}/wrist0.csv",
        f",test,,,{data}/events4.csv,{data}/wrist4.csv",
    ]
    (tmp_path / "m.csv").write_text("\n".join(rows))
    manifest = cut_windows(read_manifest(str(tmp_path / "m.csv")), AnnotationSettings())
    assert manifest.layout == (1.5, 0.5, "background")
    assert {clip.label for clip in manifest.clips} == {"", *FREQUENCIES}


def test_entire_recordings_are_held_out_and_val_without_events_decides_nothing(
    data, tiny_clip, tmp_path
):
    (tmp_path / "none.csv").write_text("start,end,label\n")

    def train(name, rows, *settings):
        (tmp_path / "m.csv").write_text("\n".join(["split,annotations,wrist", *rows]))
        paths = f"manifest={tmp_path}/m.csv", f"output={tmp_path / name}"
        result = run_cli(
            "continual", "laptop", "epochs=2", f"text.weights={tiny_clip}", *paths, *settings
        )
        assert result.returncode == 0, result.stderr
        return result.stdout, read_metadata(str(tmp_path / name / "model"))

    rows = [f"train,{data}/events{seed}.csv,{data}/wrist{seed}.csv" for seed in range(3)]
    assert list(train("a", rows, "annotations.gaps=ignore")[1].events.decoders) == ["wrist"]
    assert train("b", rows[:1])[1].temperatures == {}
    assert "val event F1" not in train("c", [rows[0], f"val,none.csv,{data}/wrist4.csv"])[0]


def test_update_compare_and_suggest_take_uncut_recordings(data, output, tmp_path, monkeypatch):
    monkeypatch.setitem(FREQUENCIES, "buzz", 7.0)
    rows = ["split,annotations,wrist"]
    for seed, split in ((10, "train"), (11, "train"), (12, "test")):
        write_recording(tmp_path, seed)
        rows.append(f"{split},events{seed}.csv,wrist{seed}.csv")
    (tmp_path / "m.csv").write_text("\n".join(rows))
    paths = f"base={output}/model", f"manifest={tmp_path}/m.csv", f"output={tmp_path}/run"
    result = run_cli("update", *paths)
    assert result.returncode == 0, result.stderr
    models = output / "model", tmp_path / "run/model"
    comparison = json.loads(run_cli("compare", *models, tmp_path / "m.csv", "--json").stdout)
    for model, key in zip(models, ("old", "new"), strict=True):
        metrics = json.loads(run_cli("evaluate", model, tmp_path / "m.csv", "--json").stdout)
        assert comparison[key] == metrics["wrist"]["events"]["f1"]
    assert (comparison["by_class"]["buzz"]["old"], comparison["by_class"]["buzz"]["new"]) == (
        0,
        100,
    )

    (tmp_path / "pool.csv").write_text("wrist\nwrist12.csv\n")
    run_cli("suggest", models[0], tmp_path / "pool.csv", "--count", 3, "--out", tmp_path / "s.csv")
    spans = sorted(
        clip.sources["wrist"].span for clip in read_manifest(str(tmp_path / "s.csv")).clips
    )
    assert len(spans) == 3
    assert all(first.end <= second.start for first, second in pairwise(spans))


def test_timed_events_of_another_model_teach_a_sensor(data, tiny_clip, tmp_path):
    lines = ["file,start,end,label,confidence"]
    for seed in range(3):
        events = render_recording(seed).annotations
        lines += [f"wrist{seed}.csv,{start},{end},{label},0.9" for start, end, label in events]
    (tmp_path / "teacher.csv").write_text("\n".join(lines))
    rows = [f"train,{data}/wrist{seed}.csv,{data}/ankle{seed}.csv" for seed in range(3)]
    (tmp_path / "m.csv").write_text("\n".join(["split,wrist,ankle", *rows]))
    paths = f"teacher={tmp_path}/teacher.csv", f"manifest={tmp_path}/m.csv", f"output={tmp_path}/a"
    settings = "modalities=ankle", "epochs=6", "calibrate=false", f"text.weights={tiny_clip}"
    result = run_cli("continual", "laptop", *paths, *settings)
    assert result.returncode == 0, result.stderr
    events = Recognizer.load(tmp_path / "a/model").events(ankle=data / "ankle4.csv").segments
    assert_events_match(events, render_recording(4).annotations, tolerance=0.7)


def test_cm3t_learns_from_annotations(tmp_path):
    labels = ["moving_left", "moving_up", "moving_right"]
    write_action_recording(tmp_path, labels, 3)
    lines = [f"{3 * index},{3 * index + 3},{label}" for index, label in enumerate(labels)]
    (tmp_path / "events.csv").write_text("\n".join(["start,end,label", *lines]))
    (tmp_path / "m.csv").write_text("split,annotations,rgb\ntrain,events.csv,rgb.mkv\n")
    network = "backbone.weights=random", "backbone.width=16", "clip.frames=4", "clip.size=32"
    settings = "annotations.window=1", "epochs=12", "train.lr=4e-3", "calibrate=false"
    paths = f"manifest={tmp_path}/m.csv", f"output={tmp_path}/run"
    result = run_cli("adapt", "cm3t-laptop", *network, *settings, *paths)
    assert result.returncode == 0, result.stderr
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["train"]["rgb"]["events"]["f1"] == 100
    events = Recognizer.load(tmp_path / "run/model").events(rgb=tmp_path / "rgb.mkv")
    assert [event.label for event in events] == labels


def test_model_of_cut_clips_finds_no_event_at_rest(data, tiny_clip, tmp_path):
    rows = ["label,split,start,end,wrist"]
    for seed in range(4):
        for start, end, label in render_recording(seed).annotations:
            rows.append(f"{label},train,{start},{end},{data}/wrist{seed}.csv")
    (tmp_path / "clips.csv").write_text("\n".join(rows))
    settings = f"manifest={tmp_path}/clips.csv", f"text.weights={tiny_clip}", "calibrate=false"
    result = run_cli("continual", "laptop", "epochs=60", *settings, f"output={tmp_path}/run")
    assert result.returncode == 0, result.stderr
    events = Recognizer.load(tmp_path / "run/model").events(wrist=data / "wrist4.csv").segments
    assert_events_match(events, render_recording(4).annotations, tolerance=1.5)


def test_released_model_of_cut_clips_gives_events(tmp_path):
    labels = ["moving_left", "moving_up", "moving_right"]
    files = write_action_recording(tmp_path, labels, 1.3)
    events = Recognizer.load(CM2NET_MODEL).events(**files)
    assert [event.label for event in events] == labels
