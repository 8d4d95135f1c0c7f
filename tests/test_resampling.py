"""Resampling, lost tracking, channel groups and scales, against closed forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cm2ray.errors import UserError
from cm2ray.signals.channel_groups import find_vectors
from cm2ray.signals.channel_scales import fit_channel_factors
from cm2ray.signals.resampling import resample_series
from cm2ray.signals.series import Channel, Series
from cm2ray.signals.series_signal import SeriesSignal
from cm2ray.signals.spectrogram import compute_spectrogram
from cm2ray.signals.stored_series import StoredSeries


def create_channels(names):
    return tuple(map(Channel, names.split()))


def create_series(timestamps, values, names="x y z", seconds=2.0):
    return Series(create_channels(names), timestamps, np.float32(values), 0.0, seconds)


def trace_point(timestamps):
    return np.stack([np.sin(timestamps), 0.2 * timestamps, 3 + np.cos(timestamps)], 1)


@given(st.integers(0, 2**32), st.integers(150, 5000))
def test_resampled_clip_does_not_depend_on_sample_times(seed, sample_count):
    intervals = np.random.default_rng(seed).uniform(0.2, 1, sample_count)
    timestamps = 2 * (intervals.cumsum() - intervals[0]) / intervals.sum()
    clip = resample_series(create_series(timestamps, trace_point(timestamps)), 32)
    step_centers = (np.arange(32) + 0.5) / 16
    np.testing.assert_allclose(clip.values[:, 0], trace_point(step_centers), atol=0.015)
    assert clip.coverage == 1


def test_vibration_faster_than_a_step_is_kept_as_its_standard_deviation():
    timestamps = np.arange(8000) / 4000
    values = 5 + 2 * np.sin(2 * np.pi * 160 * timestamps)[:, None]
    clip = resample_series(create_series(timestamps, values, "emg"), 32)
    np.testing.assert_allclose(clip.values[:, :, 0], [[5, np.sqrt(2)]] * 32, atol=0.01)


@pytest.mark.parametrize("filler", [0, np.nan])
@pytest.mark.parametrize("names", ["x y z", "0 1 2"])
def test_lost_tracking_is_interpolated(filler, names):
    timestamps = np.arange(100) / 50
    values = trace_point(timestamps)
    expected = resample_series(create_series(timestamps, values, names), 32)
    values[[10, 11, 12, 50, 70, 71]] = filler
    actual = resample_series(create_series(timestamps, values, names), 32)
    np.testing.assert_allclose(actual.values, expected.values, atol=0.004)


def test_zeros_of_a_gyroscope_at_rest_and_of_switches_are_readings():
    timestamps = np.arange(128) / 64
    gyroscope = np.sin(np.pi * timestamps.clip(0.5, 1.5) - np.pi / 2)[:, None] * [1, 2, 3]
    switches = np.eye(3)[np.arange(128) % 3] * (abs(timestamps - 1) < 0.5)[:, None]
    for values in (gyroscope.round(3), switches):
        clip = resample_series(create_series(timestamps, values), 32)
        assert not clip.values[:7].any()


def test_clip_that_lies_mostly_in_a_gap_has_no_signal():
    timestamps = np.arange(100) / 50
    states = []
    for kept in (timestamps >= 0, abs(timestamps - 1) > 0.3, timestamps < 0.5, timestamps < 0):
        series = create_series(timestamps[kept], trace_point(timestamps[kept]))
        states.append(SeriesSignal(32).find_idle_state(resample_series(series, 32)))
    assert states == [None, None, "missing", "missing"]


def test_stuck_sensor_with_a_lost_channel_is_constant():
    values = np.tile([0.1, np.nan, 985.3], (100, 1))
    clip = resample_series(create_series(np.arange(100) / 50, values), 32)
    assert SeriesSignal(32).find_idle_state(clip) == "constant"


def test_gyroscope_at_rest_is_not_rejected_as_another_unit():
    timestamps = np.arange(100) / 50
    waves = np.sin(2 * np.pi * timestamps)[:, None] * [1, 2, 3]

    def create_clip(acceleration_gain, rotation_gain):
        values = np.hstack([acceleration_gain * (0.1 * waves + 1), rotation_gain * waves])
        return resample_series(create_series(timestamps, values, "ax ay az gx gy gz"), 32)

    signal = SeriesSignal(32).fit_normalization([create_clip(1, gain) for gain in (40, 50, 60)])
    signal.validate_clip(create_clip(1, 0.5))
    assert "gx, gy, gz" in signal.describe_anomaly(create_clip(1, 0.5))
    with pytest.raises(UserError, match="ax, ay, az"):
        signal.validate_clip(create_clip(9.81, 50))


def test_stored_series_survives_encoding():
    timestamps = np.arange(100) / 50
    clip = resample_series(create_series(timestamps, trace_point(timestamps)), 8)
    decoded = StoredSeries.from_bytes(clip.to_bytes())
    assert decoded[1:] == clip[1:]
    np.testing.assert_array_equal(decoded.values, clip.values)
    with pytest.raises(ValueError, match="reshape"):
        StoredSeries.from_bytes(clip.to_bytes()[:-4])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("acc_z acc_x acc_y pressure", [(1, 2, 0)]),
        ("ax ay az gx gy gz", [(0, 1, 2), (3, 4, 5)]),
        ("x0 y0 x1 y1 score", [(0, 1), (2, 3)]),
        ("acc_x_raw acc_y_raw acc_z_raw", [(0, 1, 2)]),
        ("xacc yacc zacc", [(0, 1, 2)]),
        ("0_0 0_1 0_2 1_0 1_1 1_2", [(0, 1, 2), (3, 4, 5)]),
        ("speed velocity index yaw", []),
        ("emg_0 emg_1 emg_2", []),
    ],
)
def test_vectors_are_found_by_name(names, expected):
    assert list(find_vectors(create_channels(names))) == expected


def test_channels_of_similar_size_share_a_scale_and_others_do_not():
    sizes = np.array([0.02, 0.04, 0.08, 0.16, 90, 0])
    means = sizes * np.random.default_rng(0).standard_normal((200, 64, 6))
    inputs = np.stack([means, np.zeros_like(means)], 2)
    _, factors = fit_channel_factors(inputs, create_channels("hip knee elbow hand gyro unused"))
    shared_scale = np.sqrt(np.mean(sizes[:4] ** 2))
    np.testing.assert_allclose(factors, [1 / shared_scale] * 4 + [1 / 90, 0], rtol=0.03)


@pytest.mark.parametrize("frequency", [300, 1000, 5000])
def test_tone_peaks_in_its_mel_band_at_any_gain(frequency):
    tone = np.sin(2 * np.pi * frequency * np.arange(8000) / 16_000)
    levels = compute_spectrogram(tone)
    low, mel, high = 2595 * np.log10(1 + np.array([50, frequency, 8000]) / 700)
    assert levels[25].argmax() == round(41 * (mel - low) / (high - low)) - 1
    np.testing.assert_allclose(compute_spectrogram(tone / 100), levels, atol=1e-4)
