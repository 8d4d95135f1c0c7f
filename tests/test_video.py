"""Each test frame encodes its index in its pixels, which shows the frames that a reader returns."""

from collections import Counter
from itertools import accumulate
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import draw_numbered_frame, read_frame_number, write_numbered_video

from cm2ray import storage
from cm2ray.data.demo import write_video
from cm2ray.errors import UserError
from cm2ray.signals.decoding import TrackDecoder
from cm2ray.signals.frame_packing import pack_clips
from cm2ray.signals.preprocess import View, fit_value_range, preprocess_frames
from cm2ray.signals.readers import ClipReader
from cm2ray.signals.recordings import Recording, Source, identify_clips
from cm2ray.signals.settings import Augmentation, ClipFormat
from cm2ray.signals.spans import Span, UnreadableClipError
from cm2ray.signals.store import ClipStore
from cm2ray.signals.video_signal import VideoSignal

FRAME_COUNT = 60
CLIP = ClipFormat(frames=4, size=28)
UNEVEN_MILLISECONDS = list(accumulate([0] + [40, 130, 70, 160] * 15))[:FRAME_COUNT]
B_FRAMES = {"bf": "3", "g": "12", "x264-params": "b-adapt=0:scenecut=0"}
KINDS = {
    "b_frames.mp4": {"options": B_FRAMES},
    "variable_frame_rate.mkv": {"milliseconds": UNEVEN_MILLISECONDS},
    "late_start.mp4": {
        "milliseconds": [8300 + 100 * n for n in range(FRAME_COUNT)],
        "options": B_FRAMES,
    },
    "transport.ts": {"options": B_FRAMES},
    "no_timestamps.h264": {"options": B_FRAMES},
    "out_of_order.avi": {"codec": "mpeg4", "options": {"bf": "2", "qmax": "3"}},
    "h264.avi": {"options": B_FRAMES},
    "rotated_90.mp4": {"rotation": 90},
    "rotated_180.mp4": {"rotation": 180},
    "rotated_270.mp4": {"rotation": 270},
    "ten_bits.mp4": {"pixel_format": "yuv420p10le"},
    "gray.mkv": {"codec": "ffv1", "pixel_format": "gray"},
    "gray_16.mkv": {"codec": "ffv1", "pixel_format": "gray16le"},
    "odd_size.webm": {"codec": "libvpx-vp9", "size": (97, 65)},
    "two_streams.mkv": {"second_stream": True},
}
OTHER_KINDS = ["discarded.mp4", "cut_mid_gop.mkv", "latin1.avi", "wrong_count.avi", "jpeg", "png16"]


def remux_video(source, target, skip=0, shift_frames=0):
    with av.open(str(source)) as input_container, av.open(str(target), "w") as output_container:
        stream = output_container.add_stream_from_template(input_container.streams.video[0])
        for index, packet in enumerate(input_container.demux(video=0)):
            if packet.size and index >= skip:
                shift = shift_frames * int(0.1 / packet.time_base)
                packet.pts -= shift
                packet.dts -= shift
                packet.stream = stream
                output_container.mux(packet)


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """Each kind's recording, and the number shown by its first frame."""
    root = tmp_path_factory.mktemp("videos")
    videos = {
        name: (Recording(write_numbered_video(root / name, FRAME_COUNT, **options)), 0)
        for name, options in KINDS.items()
    }
    longer = write_numbered_video(root / "longer.mp4", FRAME_COUNT + 5, options=B_FRAMES)
    remux_video(longer, root / "discarded.mp4", shift_frames=5)
    longer = write_numbered_video(root / "longer.mp4", FRAME_COUNT + 12, options=B_FRAMES)
    remux_video(longer, root / "cut_mid_gop.mkv", skip=5)
    avi = Path(
        write_numbered_video(
            root / "plain.avi", FRAME_COUNT, codec="mjpeg", pixel_format="yuvj420p"
        )
    )
    content = avi.read_bytes()
    (root / "latin1.avi").write_bytes(content.replace(b"Lavf", b"L\xe4\xf6f"))
    length_offset = content.index(b"strh") + 40
    (root / "wrong_count.avi").write_bytes(
        content[:length_offset] + bytes([FRAME_COUNT + 9]) + content[length_offset + 1 :]
    )
    for name, suffix, scale in (("jpeg", "JPG", np.uint8(1)), ("png16", "png", np.uint16(257))):
        (root / name).mkdir()
        (root / name / "._frame_1.png").write_text("left by macOS")
        for number in range(FRAME_COUNT):
            image = draw_numbered_frame(number) * scale
            cv2.imwrite(str(root / name / f"cam2_frame_{number + 1}.{suffix}"), image)
    first_numbers = {"discarded.mp4": 5, "cut_mid_gop.mkv": 12}
    for name in OTHER_KINDS:
        videos[name] = Recording(str(root / name), 10), first_numbers.get(name, 0)
    return videos


def read_frame_numbers(recording, spans, clip=CLIP):
    """By span, the numbers that its sampled frames show, or its error message."""
    results = list(pack_clips(recording, set(spans), clip))
    assert len(results) == len(set(spans))
    numbers = {}
    for span, result in results:
        if isinstance(result, UnreadableClipError):
            numbers[span] = str(result)
        else:
            numbers[span] = [read_frame_number(frame) for frame in result[0].decode_frames()]
    return numbers


def select_midpoints(numbers):
    return [numbers[(2 * part + 1) * len(numbers) // 8] for part in range(4)]


ranges = st.tuples(st.integers(0, FRAME_COUNT - 1), st.integers(1, FRAME_COUNT)).map(
    lambda pair: (pair[0], min(pair[0] + pair[1], FRAME_COUNT))
)


@pytest.mark.parametrize("kind", [*KINDS, *OTHER_KINDS])
def test_reader_returns_requested_frames_for_each_format(recordings, kind):
    recording, first = recordings[kind]
    times = (
        UNEVEN_MILLISECONDS
        if kind == "variable_frame_rate.mkv"
        else [100 * n for n in range(FRAME_COUNT)]
    )

    @settings(max_examples=6)
    @given(st.lists(ranges, min_size=1, max_size=4))
    def check_ranges(parts):
        expected = {Span(): select_midpoints(range(first, first + FRAME_COUNT))}
        for start, stop in parts:
            seconds = Span(times[start] / 1000, (times[stop - 1] + 20) / 1000, "seconds")
            expected[Span(start, stop)] = expected[seconds] = select_midpoints(
                range(first + start, first + stop)
            )
        assert read_frame_numbers(recording, expected) == expected

    check_ranges()
    beyond = Span(FRAME_COUNT - 1, FRAME_COUNT + 1)
    assert f"the recording has {FRAME_COUNT}" in read_frame_numbers(recording, [beyond])[beyond]


def test_span_end_is_exclusive_and_short_clip_repeats_frames(recordings):
    expected = {
        Span(1.0, 1.2, "seconds"): [10, 10, 11, 11],
        Span(1.02, 1.05, "seconds"): [10, 10, 10, 10],
        Span(5.8, 6.05, "seconds"): [58, 58, 59, 59],
        Span(5.8, None, "seconds"): [58, 58, 59, 59],
        Span(5, 7, "seconds"): "5 s to 7 s reaches past the end: the recording lasts 6.000 s",
    }
    assert read_frame_numbers(recordings["b_frames.mp4"][0], expected) == expected


def test_timeline_uses_timestamps_when_one_is_repeated(tmp_path):
    times = [*range(0, 2000, 100), *range(2000, 6000, 200), 5800]
    recording = Recording(
        write_numbered_video(tmp_path / "a.mkv", 41, codec="ffv1", milliseconds=times)
    )
    span = Span(4, 4.8, "seconds")
    assert read_frame_numbers(recording, [span]) == {span: [30, 31, 32, 33]}


def test_corrupt_packet_fails_only_overlapping_clips(tmp_path):
    path = Path(write_numbered_video(tmp_path / "a.mp4", FRAME_COUNT, options=B_FRAMES))
    with av.open(str(path)) as container:
        packet = list(container.demux(video=0))[17]
    content = bytearray(path.read_bytes())
    content[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(content)
    actual = read_frame_numbers(
        Recording(str(path)), [Span(0, 8), Span(14, 22), Span(24, 32), Span(52, 60)]
    )
    assert "corrupt at frame" in actual.pop(Span(14, 22))
    assert actual == {span: select_midpoints(range(*span[:2])) for span in actual}


def test_overlapping_clips_are_decoded_in_one_pass(recordings, monkeypatch):
    decode_counts = Counter()
    decode_frames = TrackDecoder.decode_frames

    def count_frames(decoder):
        for decoded in decode_frames(decoder):
            decode_counts[decoded.packet_index] += 1
            yield decoded

    monkeypatch.setattr(TrackDecoder, "decode_frames", count_frames)
    read_frame_numbers(
        recordings["b_frames.mp4"][0], [Span(start, start + 10) for start in range(0, 31, 3)]
    )
    assert set(decode_counts.values()) == {1}
    assert len(decode_counts) == 41


def test_video_over_duration_or_size_limit_is_rejected(tmp_path):
    long = write_numbered_video(tmp_path / "long.mkv", 3, milliseconds=[0, 400_000, 800_000])
    assert "the limits are" in read_frame_numbers(Recording(long), [Span()])[Span()]
    wide = write_numbered_video(tmp_path / "wide.mkv", 1, codec="ffv1", size=(8200, 16))
    assert "the limit is 8192" in read_frame_numbers(Recording(wide), [Span()])[Span()]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.png", "2.png", "4.png"], "4.png follows 2.png"),
        (["1.png", "1.jpg"], "not evenly numbered"),
        (["rgb_1.png", "depth_1.png"], "more than one series"),
        (["1.png", "cover.png"], "cover.png in this directory of frames has no number"),
    ],
)
def test_frame_directory_with_ambiguous_numbering_is_rejected(tmp_path, names, message):
    for name in names:
        cv2.imwrite(str(tmp_path / name), draw_numbered_frame(0))
    assert message in read_frame_numbers(Recording(str(tmp_path)), [Span()])[Span()]


def test_16_bit_frames_are_stored_exactly_and_scaled_by_fitted_range(tmp_path):
    frames = np.random.default_rng(0).integers(2000, 4000, (4, 32, 32), dtype=np.uint16)
    frames[:, :8] = 0
    write_video(f"{tmp_path}/depth.mkv", frames, 10, "ffv1", "gray16le")
    [(_, [clip])] = pack_clips(Recording(f"{tmp_path}/depth.mkv"), {Span()}, CLIP)
    np.testing.assert_array_equal(clip.decode_frames(), frames)

    low, high = fit_value_range([clip])
    assert 1850 < low <= 2005 and 3995 <= high < 4150
    expected = np.where(frames, 48 + (frames - low) / (high - low) * 207, 0)
    np.testing.assert_allclose(
        preprocess_frames(clip, 32, (low, high))[..., 1], expected, atol=0.51
    )
    with pytest.raises(UserError, match="16-bit frames, but the sensor's are 8-bit"):
        preprocess_frames(clip, 32, None)


def test_preprocessing_keeps_colors_and_applies_framing_and_view(tmp_path):
    frames = np.zeros((4, 32, 64, 3), np.uint8)
    frames[:, :, :16, 0] = frames[:, :, 16:48, 1] = frames[:, :, 48:, 2] = 200
    write_video(f"{tmp_path}/bars.mkv", frames, 10, "ffv1", "bgr0")

    def get_edge_pixels(framing, view=None):
        [(_, [clip])] = pack_clips(
            Recording(f"{tmp_path}/bars.mkv"), {Span()}, ClipFormat(4, 28, framing)
        )
        return preprocess_frames(clip, 28, None, view)[0, 14, [2, 25]]

    np.testing.assert_allclose(get_edge_pixels("whole"), [[200, 0, 0], [0, 0, 200]], atol=12)
    np.testing.assert_allclose(get_edge_pixels("centre"), [[0, 200, 0], [0, 200, 0]], atol=12)
    view = View(left=0.5, width=0.5, gain=0.5, flip=True)
    np.testing.assert_allclose(get_edge_pixels("whole", view), [[0, 0, 100], [0, 100, 0]], atol=12)


def test_clip_store_jitters_within_segments_and_decodes_once(recordings, directory, monkeypatch):
    storage.copy(recordings["b_frames.mp4"][0].uri, f"{directory}/a b#1%20.mp4")
    source = Source(Recording(f"{directory}/a b#1%20.mp4"), Span(0, 48))
    store = ClipStore(f"{directory}/clips", VideoSignal(CLIP))
    ref = identify_clips([source])[source]
    [(_, first)] = store.store_clips(source.recording, {source.span: ref})
    monkeypatch.setattr(av, "open", None)
    assert list(store.store_clips(source.recording, {source.span: ref})) == [(ref, first)]

    reader = ClipReader(store, Augmentation(min_area=1, brightness=0))
    drawn = {
        tuple(map(read_frame_number, reader.read_random_view(ref, 0, epoch))) for epoch in range(20)
    }
    assert drawn == {(2, 14, 26, 38), (6, 18, 30, 42), (10, 22, 34, 46)}
    assert list(map(read_frame_number, reader.read_view(ref))) == [6, 18, 30, 42]

    storage.copy(recordings["ten_bits.mp4"][0].uri, source.recording.uri)
    assert identify_clips([source])[source].key != ref.key


def test_augmentation_is_same_for_all_frames_of_clip(tmp_path):
    still = np.random.default_rng(0).integers(0, 255, (1, 32, 32, 3), dtype=np.uint8).repeat(8, 0)
    write_video(f"{tmp_path}/still.mkv", still, 10, "ffv1", "bgr0")
    source = Source(Recording(f"{tmp_path}/still.mkv"))
    store = ClipStore(f"{tmp_path}/clips", VideoSignal(CLIP))
    ref = identify_clips([source])[source]
    list(store.store_clips(source.recording, {Span(): ref}))
    reader = ClipReader(store, Augmentation())
    clip = reader.read_random_view(ref, seed=0, draw_index=0)
    assert (clip == clip[0]).all()
    assert (clip == reader.read_random_view(ref, seed=0, draw_index=0)).all()
    assert (clip != reader.read_random_view(ref, seed=0, draw_index=1)).any()
    assert (clip != reader.read_random_view(ref, seed=1, draw_index=0)).any()
