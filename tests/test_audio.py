import wave
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition

from cm2ray.signals.audio import read_audio
from cm2ray.signals.audio_decoding import SAMPLE_RATE
from cm2ray.signals.recordings import Recording
from cm2ray.signals.spans import Span, UnreadableClipError

FRAME_RATE = 10


def generate_tone(frequency, amplitude=0.5, sample_rate=SAMPLE_RATE):
    return amplitude * np.sin(2 * np.pi * frequency * np.arange(sample_rate) / sample_rate)


def write_wav(path, channels, sample_rate=SAMPLE_RATE):
    """The standard library writes no channel mask, like many field recorders."""
    with wave.open(str(path), "wb") as file:
        file.setparams((len(channels), 2, sample_rate, 0, "NONE", ""))
        file.writeframes((np.transpose(channels) * 32767).astype("<i2").tobytes())
    return path


def read_samples(path, start=0, end=None):
    [(_, samples)] = read_audio(Recording(str(path)), {Span(start, end, "seconds")})
    return samples


def measure_amplitudes(samples):
    """Of one second, by frequency in Hz."""
    return 2 * np.abs(np.fft.rfft(samples, SAMPLE_RATE)) / SAMPLE_RATE


def encode_audio(stream, samples, first_pts=0):
    frame = av.AudioFrame.from_ndarray(np.float32([samples]), "fltp", "mono")
    frame.sample_rate = SAMPLE_RATE
    frame.pts = first_pts
    frame.time_base = Fraction(1, SAMPLE_RATE)
    return [*stream.encode(frame), *stream.encode()]


def write_transport_stream(path, seconds, tone_start, dropped_count=0, audio_seconds=None):
    """A keyframe each second, and a short tone. The first ``dropped_count`` frames are cut."""
    with av.open(str(path), "w") as container:
        options = {"x264-params": f"keyint={FRAME_RATE}:scenecut=0:bframes=0"}
        video = container.add_stream("libx264", FRAME_RATE, options)
        video.cctx.width = video.cctx.height = 32
        audio = container.add_stream("mp2", SAMPLE_RATE, layout="mono")
        packets = []
        for index in range(seconds * FRAME_RATE):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32), index, np.uint8), "gray")
            frame.pts = FRAME_RATE + index
            packets += video.encode(frame)
        packets = [*packets, *video.encode()][dropped_count:]
        samples = np.zeros(round((audio_seconds or seconds) * SAMPLE_RATE))
        samples[round(tone_start * SAMPLE_RATE) :][:1600] = generate_tone(440)[:1600]
        packets += encode_audio(audio, samples, SAMPLE_RATE)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def find_onsets(samples):
    loud_seconds = np.flatnonzero(np.abs(samples) > 0.2) / SAMPLE_RATE
    return loud_seconds[np.diff(loud_seconds, prepend=-1) > 0.2].tolist()


@pytest.mark.parametrize("sample_rate", [SAMPLE_RATE, 44_100])
@pytest.mark.parametrize(
    "gains",
    [[1], [1, 1], [1, -1], [0, 1], [0, 0, 0, 1, 0, 0], [0, 1, -1] * 3, [0] * 69 + [1]],
    ids=len,
)
def test_downmix_keeps_level_of_one_source(tmp_path, gains, sample_rate):
    channels = np.outer(gains, generate_tone(440, sample_rate=sample_rate))
    samples = read_samples(write_wav(tmp_path / "a.wav", channels, sample_rate))
    assert measure_amplitudes(samples)[440] == pytest.approx(0.5, abs=0.01)


def test_downmix_keeps_every_microphone_without_clipping(tmp_path):
    frequencies = [310, 470, 590, 700, 930, 1130]
    channels = [generate_tone(frequency, 0.9) for frequency in frequencies]
    samples = read_samples(write_wav(tmp_path / "a.wav", channels))
    amplitudes = measure_amplitudes(samples)[frequencies]
    assert amplitudes == pytest.approx([amplitudes[0]] * 6, rel=0.01)
    assert amplitudes[0] >= 0.9 / 6 and np.abs(samples).max() <= 0.901


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4"])
def test_default_audio_track_is_read(tmp_path, name):
    with av.open(str(tmp_path / name), "w") as container:
        streams = [container.add_stream("flac", SAMPLE_RATE, layout="mono") for _ in range(3)]
        streams[1].disposition = Disposition.default
        for stream, frequency in zip(streams, [300, 440, 900], strict=True):
            container.mux(encode_audio(stream, generate_tone(frequency)))
    assert measure_amplitudes(read_samples(tmp_path / name))[440] == pytest.approx(0.5, abs=0.01)


def test_audio_counts_from_first_decoded_frame_when_file_starts_between_keyframes(tmp_path):
    path = write_transport_stream(tmp_path / "a.ts", 4, 2.6, dropped_count=3)
    assert find_onsets(read_samples(path)) == pytest.approx([1.6], abs=0.005)


@pytest.mark.parametrize("audio_seconds", [1.2, 2, 2.3])
def test_audio_follows_video_when_timestamps_restart(tmp_path, audio_seconds):
    part = write_transport_stream(tmp_path / "a.ts", 2, 0.7, audio_seconds=audio_seconds)
    (tmp_path / "joined.ts").write_bytes(part.read_bytes() * 3)
    onsets = find_onsets(read_samples(tmp_path / "joined.ts"))
    assert onsets == pytest.approx([0.7, 2.7, 4.7], abs=0.025)


def test_corrupt_audio_packet_costs_only_its_range(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("flac", SAMPLE_RATE, layout="mono")
        packets = encode_audio(stream, np.tile(generate_tone(440), 3))
        middle = packets[len(packets) // 2]
        middle.update(b"\xff\xf8" + b"\xff" * (middle.size - 2))
        container.mux(packets)
    assert isinstance(read_samples(tmp_path / "a.mkv", 1, 2), UnreadableClipError)
    for start in (0, 2):
        samples = read_samples(tmp_path / "a.mkv", start, start + 1)
        assert measure_amplitudes(samples)[440] == pytest.approx(0.5, abs=0.01)


def test_audio_of_a_recording_in_several_files_follows_its_video(tmp_path):
    write_transport_stream(tmp_path / "part_1.ts", 2, 0.6, audio_seconds=1.5)
    write_transport_stream(tmp_path / "part_2.ts", 2, 1)
    assert find_onsets(read_samples(tmp_path, 0, 4)) == pytest.approx([0.6, 3], abs=0.01)
