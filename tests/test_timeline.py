"""Timelines and live streams, with the trained model in ``released``."""

import csv
import json
from itertools import pairwise
from xml.etree import ElementTree

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_fixtures import HOSTILE_NAMES
from support import CM2NET_MODEL, CM3T_MODEL, write_action_recording

from cm2ray import Recognizer, UserError, storage
from cm2ray.data.timing import compute_windows
from cm2ray.evaluation.calibration import fit_threshold
from cm2ray.evaluation.segments import (
    Segment,
    Segments,
    WindowPrediction,
    merge_multi_label_windows,
    merge_windows,
)
from cm2ray.inference.prediction import PredictionBuilder
from cm2ray.report.segment_writers import create_segment_writer
from cm2ray.signals import video
from cm2ray.signals.decoding import TrackDecoder

LABELS = ["moving_left", "coming_closer", "moving_up", "moving_away", "moving_right", "moving_down"]
SECONDS = 1.5


@pytest.fixture(scope="module")
def recognizer():
    return Recognizer.load(CM2NET_MODEL)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_action_recording(tmp_path_factory.mktemp("drive"), LABELS, SECONDS)


def get_labels_at_midpoints(timeline):
    times = SECONDS * (np.arange(len(LABELS)) + 0.5)
    return [next(s.label for s in timeline if s.end > time) for time in times]


def read_frames(path):
    pixel_format = "gray16le" if str(path).endswith("depth.mkv") else "rgb24"
    return [frame.to_ndarray(format=pixel_format) for frame in video.decode_video(str(path))]


def test_timeline_recognizes_actions_in_misaligned_windows(recognizer, files):
    timeline = recognizer.timeline(depth=files["depth"], threshold=0)
    times = np.arange(0, 9, 0.05)
    actual = [next(s.label for s in timeline if s.end > time) for time in times]
    assert np.mean(np.array(LABELS)[(times // SECONDS).astype(int)] == actual) > 0.7


@pytest.mark.parametrize("sensors", [["rgb"], ["depth"], ["rgb", "depth"]])
def test_timeline_detects_each_action_and_decodes_each_file_once(
    recognizer, files, sensors, monkeypatch
):
    passes = []
    decode_frames = TrackDecoder.decode_frames

    def record_pass(decoder):
        passes.append(decoder)
        return decode_frames(decoder)

    monkeypatch.setattr(TrackDecoder, "decode_frames", record_pass)
    timeline = recognizer.timeline(**{name: files[name] for name in sensors}, threshold=0)
    assert get_labels_at_midpoints(timeline) == LABELS
    assert (timeline.seconds, len(passes), timeline.notes) == (9, len(sensors), [])


def test_window_scores_match_across_timeline_batch_and_stream(recognizer, files):
    frames = read_frames(files["depth"])
    stream = recognizer.stream(1.5, 1.5, threshold=0)
    samples = [recognizer.sample(depth=clip) for clip in np.reshape(frames, (6, 15, 64, 64))]
    builder = PredictionBuilder(recognizer.model.metadata, sliding_window=True)
    clip_predictions = [
        builder.build_prediction(scores, ["depth"])
        for scores in recognizer.model.compute_scores(samples, sliding_window=True)
    ]
    timeline = recognizer.timeline(depth=files["depth"], window=1.5, step=1.5, threshold=0)
    assert [(s.start, s.label) for s in timeline] == [(1.5 * n, x) for n, x in enumerate(LABELS)]
    expected = [prediction.confidence for prediction in clip_predictions]
    assert [s.confidence for s in timeline] == pytest.approx(expected, abs=1e-4)
    pushed = [stream.push(7 + n / 10, depth=frame) for n, frame in enumerate(frames)]
    assert {n: prediction.scores for n, prediction in enumerate(pushed) if prediction} == {
        15 * (n + 1): pytest.approx(prediction.scores, abs=1e-5)
        for n, prediction in enumerate(clip_predictions[:-1])
    }


def test_timeline_drops_sensor_after_its_recording_ends(recognizer, files, tmp_path):
    short = write_action_recording(tmp_path, LABELS[:2], SECONDS)["depth"]
    options = {"window": 1.5, "step": 1.5, "threshold": 0}
    both, rgb, complete = (
        recognizer.timeline(rgb=files["rgb"], depth=depth, **options)
        for depth in (short, None, files["depth"])
    )
    assert both.segments == complete.segments[:2] + rgb.segments[2:] != rgb.segments
    assert both.notes == ["depth ends at 3.0 s of 9.0 s; the rest is without it."]


def test_corrupt_frame_affects_only_overlapping_windows(recognizer, files, tmp_path):
    for number, frame in enumerate(read_frames(files["depth"])):
        cv2.imwrite(str(tmp_path / f"{number}.png"), frame)
    (tmp_path / "33.png").write_bytes(b"lost")
    with pytest.raises(UserError, match="add depth_fps="):
        recognizer.timeline(depth=tmp_path)
    timeline = recognizer.timeline(depth=tmp_path, depth_fps=10, window=1.5, step=1.5, threshold=0)
    assert get_labels_at_midpoints(timeline) == [*LABELS[:2], "unknown", *LABELS[3:]]
    assert "between 3.0 s and 4.5 s. In the first, 33.png" in timeline.notes[0]


def test_threshold_defaults_to_models_and_labels_low_confidence_unknown(
    recognizer, files, tmp_path
):
    default_threshold = recognizer.model.metadata.windows.thresholds["rgb"]
    assert recognizer.timeline(rgb=files["rgb"]) == recognizer.timeline(
        rgb=files["rgb"], threshold=default_threshold
    )
    assert [s[:3] for s in recognizer.timeline(rgb=files["rgb"], threshold=1)] == [
        (0, 9, "unknown")
    ]
    stream = recognizer.stream(threshold=1)
    predictions = [
        stream.push(n / 10, rgb=frame) for n, frame in enumerate(read_frames(files["rgb"]))
    ]
    assert {prediction.label for prediction in predictions if prediction} == {"unknown"}


@given(st.lists(st.tuples(st.integers(0, 10**4), st.booleans()), min_size=1, max_size=200))
def test_fitted_threshold_is_highest_that_keeps_95_percent_of_correct_predictions(predictions):
    confidence, correct = map(np.array, zip(*predictions, strict=True))
    confidence = (confidence + 0.5) / 1e4
    threshold = fit_threshold(confidence, correct)
    correct_confidence = confidence[correct]
    assert np.sum(correct_confidence >= threshold) >= 0.95 * len(correct_confidence)
    assert not len(correct_confidence) or np.sum(
        correct_confidence >= threshold + 1e-4
    ) < 0.95 * len(correct_confidence)


@given(st.floats(0.05, 60), st.floats(0.5, 5), st.floats(0.1, 1), st.randoms())
def test_segments_cover_recording_without_gap_or_overlap(seconds, window, step_fraction, rng):
    bounds = compute_windows(seconds, window, step_fraction * window)
    predictions = [
        WindowPrediction(rng.choice("ab"), rng.random(), rng.random() < 0.7) for _ in bounds
    ]
    actual = merge_windows(bounds, predictions)
    assert (actual[0].start, actual[-1].end) == (0, pytest.approx(seconds, abs=1e-3))
    assert all(a.end == b.start and a.label != b.label for a, b in pairwise(actual))
    assert all(segment.start < segment.end for segment in actual)


def test_multi_label_windows_give_overlapping_segments():
    probabilities = np.array([[0.9, 0.1], [0.7, 0.8], [0.2, 0.6], [0.1, 0.3]])
    assert merge_multi_label_windows(compute_windows(4, 1, 1), "ab", probabilities, 0.5) == [
        (0, 2, "a", 0.8),
        (1, 3, "b", 0.7),
        (3, 4, "unknown", 0.3),
    ]


def test_stream_drops_stalled_sensor_and_skips_gap(recognizer, files):
    rgb, depth = (read_frames(files[name]) for name in ("rgb", "depth"))
    stream = recognizer.stream(1.5, 1.5)
    used = []
    for n in [*range(46), *range(300, 331)]:
        if n < 15:
            stream.push(n / 10, depth=depth[n])
        if prediction := stream.push(n / 10, rgb=rgb[n % 90]):
            used.append((n, prediction.modalities))
    assert used == [(15, ["rgb", "depth"]), *((n, ["rgb"]) for n in (30, 45, 315, 330))]
    for frames, message in (
        ({"rgb": rgb[0]}, "follows one at 33"),
        ({"depth": rgb[0]}, "8-bit frames"),
        ({"depth": depth[0].astype(float)}, "the frame is float64"),
    ):
        with pytest.raises(UserError, match=message):
            stream.push(1, **frames)


def test_stream_warns_when_timestamps_are_not_seconds(recognizer, files):
    stream = recognizer.stream()
    with pytest.warns(UserWarning, match="times in seconds"):
        for n, frame in enumerate(read_frames(files["rgb"])[:15]):
            assert stream.push(100 * n, rgb=frame) is None


def test_predict_suggests_timeline_for_long_recording(files, cli):
    assert "--timeline" in cli("predict", CM2NET_MODEL, f"rgb={files['rgb']}")[2]


def test_cm3t_timeline_cuts_side_modality_to_each_window(files, tmp_path):
    recognizer = Recognizer.load(CM3T_MODEL)
    frames = read_frames(files["rgb"])
    track = np.random.default_rng(0).normal(size=(60, 3))
    np.save(tmp_path / "track.npy", track)
    options = {"window": 1.5, "step": 1.5, "threshold": 0}
    timeline = recognizer.timeline(
        rgb=files["rgb"], track=tmp_path / "track.npy", track_fps=10, **options
    )
    clip_predictions = [
        recognizer.predict(
            rgb=np.stack(frames[n : n + 15]), track=track[n : n + 15] if n < 60 else None
        )
        for n in range(0, 90, 15)
    ]
    assert get_labels_at_midpoints(timeline) == [
        prediction.label for prediction in clip_predictions
    ]
    assert timeline.notes[0].startswith("track is left out of 2 window(s) between 6.0 s and 9.0 s")


def test_timeline_command_writes_every_format(cli, files, directory, tmp_path):
    storage.copy(str(files["rgb"]), f"{directory}/drive.mkv")
    names = [f"out.{suffix}" for suffix in ("csv", "json", "SRT", "vtt", "png")]
    arguments = "predict", CM2NET_MODEL, f"rgb={directory}/drive.mkv", "--timeline"
    status, printed, _ = cli(*arguments, "--json", *(f"--out={directory}/{n}" for n in names))
    segments = json.loads(printed)["segments"]
    assert status == 0 and storage.read_json(f"{directory}/out.json")["segments"] == segments
    times = [pytest.approx((s["start"], s["end"])) for s in segments]
    for name in ("out.SRT", "out.vtt"):
        with storage.open_for_reading(f"{directory}/{name}") as path, av.open(path) as container:
            cues = [p for p in container.demux() if p.size]
            assert [(p.pts / 1000, (p.pts + p.duration) / 1000) for p in cues] == times
    table = storage.read_bytes(f"{directory}/out.csv").decode("utf-8-sig").splitlines()
    assert [row["label"] for row in csv.DictReader(table)] == [s["label"] for s in segments]
    assert storage.read_bytes(f"{directory}/out.png").startswith(b"\x89PNG")
    assert len(cli(*arguments)[1].splitlines()) == 1 + len(segments)
    assert "add --force" in cli(*arguments, f"--out={directory}/out.csv")[2]


@pytest.mark.filterwarnings("ignore:Glyph")
def test_segment_writers_escape_labels(tmp_path):
    labels = [*HOSTILE_NAMES, "a\n\n2\n00:00:00,000 --> 00:00:01,000"]
    timeline = Segments([Segment(n, n + 1, x, 0.5) for n, x in enumerate(labels)], 5, 1, 1)
    for suffix in ("csv", "srt", "vtt", "svg"):
        create_segment_writer(f"{tmp_path}/t.{suffix}", False)(timeline)
    assert "'=1+1" in (tmp_path / "t.csv").read_text()
    for name in ("t.srt", "t.vtt"):
        text = (tmp_path / name).read_text()
        assert "<script" not in text
        header_count = 1 if name.endswith("vtt") else 0
        assert text.count("\n\n") == len(labels) + header_count
    assert set(HOSTILE_NAMES) <= set(ElementTree.parse(tmp_path / "t.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--timeline", "--step=5"], "step (5 s) must not exceed window"),
        (["--timeline", "--threshold=90"], "from 0 to 1"),
        (["--timeline", "--window=nan"], "window must be from"),
        (["--timeline", "--out=a.xls"], "must end in one of"),
        (["--timeline", "depth=nowhere.mkv"], "no such file"),
        (["--timeline", "rgb_fps=fast"], "rgb_fps must be a number"),
        (["--window=2"], "need --timeline"),
    ],
)
def test_timeline_command_rejects_invalid_arguments(cli, files, arguments, message):
    status, _, errors = cli("predict", CM2NET_MODEL, f"rgb={files['rgb']}", *arguments)
    assert status == 2 and message in errors
