import time
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from downloads import write_recording
from hypothesis import given
from hypothesis import strategies as st

from cm2ray.data.manifest import SideColumns
from cm2ray.data.manifest_reading import read_manifests_with_side_modalities
from cm2ray.data.settings import SideSettings
from cm2ray.data.side_alignment import SideRequest
from cm2ray.data.side_flow import compute_flow_images
from cm2ray.model.side_features import SideExtractor
from cm2ray.model.side_networks import fetch_extractor
from cm2ray.model.weights import WeightStore
from cm2ray.signals import audio
from cm2ray.signals.audio_decoding import SAMPLE_RATE
from cm2ray.signals.frame_packing import pack_clips
from cm2ray.signals.recordings import Recording, Source
from cm2ray.signals.settings import ClipFormat
from cm2ray.signals.spans import WITH_VIDEO, Span
from cm2ray.signals.stored_clip import StoredClip
from cm2ray.signals.video_signal import VideoSignal

PITCHES = [300, 900, 500, 1500, 700, 1100]
CLIP = ClipFormat(4, 32)


def measure_pitch(samples):
    return abs(np.fft.rfft(samples, SAMPLE_RATE)).argmax()


def build_span(start, end):
    return Span(start, end, "seconds")


def extract_features(directory, kind, request, weights=None, steps=4, clip=CLIP):
    store = WeightStore(str(directory / "weights"))
    spec, _ = fetch_extractor(
        kind, f"{weights}/model.safetensors", SideSettings(steps=steps), store
    )

    def load_video(source):
        return next(pack_clips(source.recording, {source.span}, clip))[1][0]

    extractor = SideExtractor(spec, VideoSignal(clip), store.directory, "cpu")
    [(_, actual)] = extractor.extract_features([request], load_video)
    return actual


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("audio")
    return [
        write_recording(directory / "video.mp4", [0] * 6, PITCHES),
        write_recording(directory / "audio.wav", None, PITCHES, audio_codec="pcm_s16le"),
        write_recording(directory / "audio.flac", None, PITCHES, audio_codec="flac"),
        # The video starts two seconds into this file, and times count from its first frame.
        write_recording(
            directory / "late.mkv", [0] * 6, [99, 99, *PITCHES], audio_codec="flac", delay=2
        ),
    ]


@given(file=st.integers(0, 3), tenths=st.sets(st.integers(0, 57), min_size=1, max_size=6))
def test_read_audio_returns_samples_of_each_span(recordings, file, tenths):
    spans = {build_span(n / 10, n / 10 + 0.1) for n in tenths}
    actual = dict(audio.read_audio(Recording(recordings[file]), spans))
    assert actual.keys() == spans
    for span, samples in actual.items():
        assert len(samples) == SAMPLE_RATE // 10
        assert measure_pitch(samples) == pytest.approx(PITCHES[int(span.start + 0.05)], abs=6)


def test_read_audio_returns_none_without_stream_and_error_past_end(recordings, tmp_path):
    mute = write_recording(tmp_path / "mute.mp4", [0])
    assert list(audio.read_audio(Recording(mute), {build_span(0, 1)})) == [(build_span(0, 1), None)]
    actual = dict(
        audio.read_audio(Recording(recordings[1]), {build_span(5, 8), build_span(0, None)})
    )
    assert "the audio lasts 6.000 s" in str(actual[build_span(5, 8)])
    assert len(actual[build_span(0, None)]) == 6 * SAMPLE_RATE


def test_audio_inherits_time_range_of_video_frames(recordings, tmp_path, tiny_extractors):
    video = Source(Recording(recordings[0]), Span(10, 30))
    audio_recording = Recording(recordings[1])
    inherited, explicit, other = (
        extract_features(
            tmp_path,
            "audio",
            SideRequest(Source(audio_recording, span), video),
            tiny_extractors / "audio",
        )
        for span in (WITH_VIDEO, build_span(1, 3), build_span(0, 2))
    )
    assert inherited.shape == (4, 16)
    assert np.array_equal(inherited, explicit) and not np.allclose(inherited, other, atol=0.01)


def test_text_features_equal_mean_token_of_encoder(recordings, tmp_path, tiny_extractors):
    from transformers import AutoModel, AutoTokenizer

    (tmp_path / "transcript.txt").write_text("hello there. bye")
    transcript = Source(Recording(str(tmp_path / "transcript.txt")), WITH_VIDEO)
    request = SideRequest(transcript, Source(Recording(recordings[0])))
    actual = extract_features(tmp_path, "text", request, tiny_extractors / "text", steps=2)
    model = AutoModel.from_pretrained(tiny_extractors / "text")
    tokenizer = AutoTokenizer.from_pretrained(tiny_extractors / "text")
    for vector, sentence in zip(actual, ["hello there.", "bye"], strict=True):
        expected = model(**tokenizer(sentence, return_tensors="pt"))[0][0].mean(0)
        torch.testing.assert_close(torch.tensor(vector), expected)


def test_array_is_cut_by_its_sample_rate_and_averaged(recordings, tmp_path):
    path = str(tmp_path / "a.npy")
    video = Source(Recording(recordings[0]), build_span(2, 4))
    np.save(path, np.arange(24)[:, None] * [1, -1])

    def read_array(fps, span):
        return extract_features(
            tmp_path, "array", SideRequest(Source(Recording(path, fps), span), video)
        )

    assert read_array(4, WITH_VIDEO)[:, 0].tolist() == [8.5, 10.5, 12.5, 14.5]
    assert read_array(None, Span(0, 4))[:, 1].tolist() == [0, -1, -2, -3]
    assert "has no timestamps" in str(read_array(None, WITH_VIDEO))
    for invalid_values, message in (
        ([[np.nan]], "NaN"),
        ([1.0], "steps, features"),
        ([[{}]], "no .npy file of numbers"),
    ):
        np.save(path, np.array(invalid_values))
        assert message in str(read_array(None, Span(0, 1)))


@pytest.mark.parametrize(
    ("columns", "cells", "stride", "expected"),
    [
        ("start,end,x_fps", "2,4,50", None, (100, 200)),
        ("start_frame,end_frame,fps,x_fps", "20,40,10,50", None, (100, 200)),
        ("rgb_start,rgb_end,x_offset,x_fps", "2,4,-0.2,50", None, (90, 190)),
        ("start,end,x_start,x_fps", "2,4,1,50", None, (50, 150)),
        ("start,end,x_start_frame", "2,4,0", None, (0, 400)),
        ("x_fps", "50", None, (0, 300)),
        # Four frames at a stride of 2 are the middle 0.8 s.
        ("start,end,x_fps", "2,4,50", 2, (130, 170)),
    ],
)
def test_side_modality_range_follows_video_range(
    recordings, tmp_path, columns, cells, stride, expected
):
    np.save(tmp_path / "a.npy", np.arange(400)[:, None])
    (tmp_path / "m.csv").write_text(f"rgb,x,{columns}\n{recordings[0]},a.npy,{cells}\n")
    [manifest] = read_manifests_with_side_modalities(
        str(tmp_path / "m.csv"), SideColumns("rgb", {"x": False})
    )
    request = SideRequest.from_clip(manifest.clips[0], "x", "rgb")
    actual = extract_features(
        tmp_path, "array", request, steps=2, clip=ClipFormat(4, 32, stride=stride)
    )
    assert actual.ravel().tolist() == np.arange(*expected).reshape(2, -1).mean(1).tolist()


def test_audio_from_video_applies_offset_and_stride_window(recordings, tmp_path):
    (tmp_path / "m.csv").write_text(f"rgb,start,end,audio_offset\n{recordings[0]},2,4,0.5\n")
    [manifest] = read_manifests_with_side_modalities(
        str(tmp_path / "m.csv"), SideColumns("rgb", {"audio": True})
    )
    request = SideRequest.from_clip(manifest.clips[0], "audio", "rgb")
    [(_, [video])] = pack_clips(
        request.video.recording, {build_span(2, 4)}, ClipFormat(4, 32, stride=2)
    )
    assert request.locate_range("audio", video)[1].span == build_span(3.1, 3.9)


def test_read_audio_handles_channel_layout_change(tmp_path):
    with open(tmp_path / "joined.aac", "wb") as joined:
        for layout, tone in (("mono", 300), ("stereo", 900)):
            path = write_recording(tmp_path / f"{layout}.aac", None, [tone], layout=layout)
            joined.write(Path(path).read_bytes())
    actual = dict(
        audio.read_audio(Recording(joined.name), {build_span(0.2, 0.8), build_span(1.3, 1.9)})
    )
    assert list(map(measure_pitch, actual.values())) == [300, 900]


@pytest.mark.parametrize("method", ["dis", "tvl1"])
def test_optical_flow_recovers_known_shift(method):
    texture = cv2.GaussianBlur(np.random.default_rng(0).random((128, 128)), (0, 0), 3)
    texture = cv2.normalize(texture, None, 0, 255, cv2.NORM_MINMAX).astype(np.uint8)
    frames = np.stack([np.roll(texture, (-2 * n, 4 * n), (0, 1)) for n in range(3)])
    clip = VideoSignal(ClipFormat(3, 112)).convert_array(frames)
    images = compute_flow_images(clip, 112, method)
    # The extreme values correspond to 8 of 112 pixels.
    pixels = (np.median(images[..., :2], (1, 2)) / 127.5 - 1) * 8
    np.testing.assert_allclose(pixels, [[4 * 7 / 8, -2 * 7 / 8]] * 2, atol=0.2)


def test_long_array_costs_each_window_only_its_own_rows(tmp_path):
    row_count, sample_rate = 3_600_000, 1000
    np.save(tmp_path / "a.npy", np.arange(row_count, dtype=np.float32)[:, None])
    store = WeightStore(str(tmp_path))
    spec, _ = fetch_extractor("array", "", SideSettings(steps=2), store)
    side = Source(Recording(str(tmp_path / "a.npy"), sample_rate), WITH_VIDEO)
    requests = [
        SideRequest(side, Source(Recording("video"), build_span(start, start + 2)))
        for start in range(3599)
    ]
    extractor = SideExtractor(spec, VideoSignal(CLIP), store.directory, "cpu")
    start_time = time.process_time()
    features = dict(
        extractor.extract_features(
            requests, lambda video: StoredClip([], 8, seconds=2, start=video.span.start)
        )
    )
    assert time.process_time() - start_time < 5
    assert features[requests[-1]].ravel() == pytest.approx([3_598_499.5, 3_599_499.5], rel=1e-5)
