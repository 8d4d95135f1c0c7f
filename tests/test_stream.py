"""Streams with outages and wrong timestamps, and arrays of the wrong shape."""

import tracemalloc
import warnings
from contextlib import suppress

import numpy as np
import pytest
from support import CM2NET_MODEL

from cm2ray import Prediction, Recognizer, UserError
from cm2ray.data import demo
from cm2ray.inference import streaming
from cm2ray.inference.inputs import CheckedSample

EPOCH_SECONDS = 1.8e9
CLIPS = demo.render_clip("moving_up", np.random.default_rng(0))


@pytest.fixture(scope="module")
def recognizer():
    return Recognizer.load(CM2NET_MODEL)


@pytest.fixture
def stream(recognizer, monkeypatch):
    """Has windows of 2 s at steps of 1 s. Its predictions only name the sensors in the window."""

    def read_sample(model, clips):
        return CheckedSample(dict.fromkeys(clips), [], [])

    def compute_scores(samples, sliding_window):
        return np.zeros((len(samples), len(recognizer.classes)))

    monkeypatch.setattr(streaming, "read_sample", read_sample)
    monkeypatch.setattr(recognizer.model, "compute_scores", compute_scores)
    return recognizer.stream(2, 1)


def push_frame(stream, seconds, sensor="rgb"):
    return stream.push(seconds, **{sensor: CLIPS[sensor][0]})


def list_prediction_times(stream, timestamps):
    return [seconds for seconds in timestamps if push_frame(stream, seconds)]


@pytest.mark.parametrize(
    "frames_in_outage", [[], [41, 58], [41, 42, 50, 58], [40, 45, 50, 55], [40, 41, 42, 57, 58, 59]]
)
def test_window_with_almost_no_frames_gives_no_prediction(stream, frames_in_outage):
    timestamps = [number / 10 for number in [*range(40), *frames_in_outage, *range(60, 91)]]
    prediction_times = list_prediction_times(stream, timestamps)
    assert [seconds for seconds in prediction_times if seconds >= 5] == [8, 9]


@pytest.mark.parametrize(
    "timestamps",
    [
        np.arange(13) / 2,
        np.sort(np.random.default_rng(0).choice(186, 140, replace=False)) / 30,
        (np.arange(32)[:, None] / 5 + np.arange(6) / 500).ravel(),
    ],
    ids=["slow", "dropped frames", "bursts"],
)
def test_irregular_frames_give_one_prediction_per_step(stream, timestamps):
    assert len(list_prediction_times(stream, timestamps)) == 5


@pytest.mark.filterwarnings("ignore:.*dropped")
@pytest.mark.parametrize("error_seconds", [EPOCH_SECONDS, -EPOCH_SECONDS, 30, 1.55, -0.55])
@pytest.mark.parametrize("wrong_index", [0, 1, 2, 51])
@pytest.mark.parametrize("sensors", [["rgb"], ["rgb", "depth"]])
def test_stream_recovers_from_one_wrong_timestamp(stream, sensors, wrong_index, error_seconds):
    frames = [(number / 10, sensor) for number in range(120) for sensor in sensors]
    predictions = []
    for index, (seconds, sensor) in enumerate(frames):
        if index == wrong_index:
            with suppress(UserError):
                push_frame(stream, seconds + error_seconds, sensor)
        elif (prediction := push_frame(stream, seconds, sensor)) and seconds > 8.95:
            predictions.append(prediction.modalities)
    assert predictions == [sensors] * 3


def test_sensor_with_offset_timestamps_is_dropped_with_warning(stream):
    predictions = []
    with pytest.warns(UserWarning, match="Do all sensors use one clock"):
        for number in range(51):
            predictions.append(push_frame(stream, number / 10))
            predictions.append(push_frame(stream, EPOCH_SECONDS + number / 10, "depth"))
    assert [prediction.modalities for prediction in predictions if prediction] == [["rgb"]] * 4


@pytest.mark.parametrize(
    ("first_seconds", "interval"), [(EPOCH_SECONDS, 0.01), (-1e-9, 1e-9)], ids=["epoch", "units"]
)
def test_memory_stays_bounded_with_wrong_timestamps(stream, recognizer, first_seconds, interval):
    stream = recognizer.stream(0.05, 0.05)
    push_frame(stream, first_seconds, "depth")
    allocated_bytes = []
    with warnings.catch_warnings(action="ignore"):
        tracemalloc.start()
        for number in range(1000):
            push_frame(stream, number * interval)
            allocated_bytes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    # The last 700 frames would take over 500 kB.
    assert allocated_bytes[-1] - allocated_bytes[300] < 100_000


def test_stream_returns_prediction_without_sensors(recognizer):
    stream = recognizer.stream(2, 1)
    blank_frame = np.zeros_like(CLIPS["rgb"][0])
    predictions = [stream.push(number / 10, rgb=blank_frame) for number in range(21)]
    note = "rgb is not used, because its frames are blank."
    assert predictions[-1] == Prediction([], "unknown", notes=[note])


def test_predict_command_prints_label_and_notes_without_sensors(cli, monkeypatch):
    prediction = Prediction([], "unknown", notes=["rgb is blank"])
    monkeypatch.setattr(Recognizer, "predict", lambda self, **clips: prediction)
    assert cli("predict", CM2NET_MODEL, "rgb=clip.mp4") == (0, "unknown\n", "rgb is blank\n")


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
@pytest.mark.parametrize("channel_axis", [0, 2])
def test_single_frame_is_rejected_as_clip(recognizer, channel_count, channel_axis):
    frame = np.stack([CLIPS["ir"][n] for n in range(channel_count)], channel_axis)
    with pytest.raises(UserError, match=r"rgb: the array is uint8 \("):
        recognizer.predict(rgb=frame)


def test_short_gray_clip_is_accepted_with_channel_axis(recognizer):
    clip = CLIPS["ir"][::6][:3, ..., None]
    expected = recognizer.predict(rgb=clip.repeat(2, axis=0)[..., 0])
    assert recognizer.predict(rgb=clip).scores == pytest.approx(expected.scores)
