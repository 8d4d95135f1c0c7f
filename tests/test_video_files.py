"""Video files as cameras and recorders write them. Each frame shows its own number."""

import zlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from camera_files import (
    draw_depth_frame,
    get_encoder_arguments,
    join_files,
    list_packet_extents,
    read_clip,
    read_numbers,
    write_tracks,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from support import draw_numbered_frame, write_numbered_video

from cm2ray import storage
from cm2ray.signals.clip_reading import read_clips, read_timeline
from cm2ray.signals.recordings import Recording, Source, identify_clips
from cm2ray.signals.spans import Span, UnreadableClipError

FORMATS = [
    *(("mp4", name) for name in ("h264", "h264_b", "h264_open", "hevc", "mpeg4", "vp9")),
    *(("mov", name) for name in ("h264_b", "hevc")),
    *(("mkv", name) for name in ("h264_open", "hevc", "mpeg2", "ffv1")),
    *(("ts", name) for name in ("h264", "h264_b", "hevc", "mpeg2")),
    ("webm", "vp9"),
    ("flv", "h264_b"),
    ("avi", "mpeg4"),
    ("avi", "h264_b"),
    ("h264", "h264_b"),
]


def create_span(start, end):
    return Span(start, end, "seconds")


@settings(max_examples=80)
@given(
    st.sampled_from(FORMATS),
    st.sampled_from([Fraction(24), Fraction(25), Fraction(30_000, 1001), Fraction(60)]),
    st.integers(0, 10**6),
    st.sampled_from([0, 90, 180, 270]),
    st.booleans(),
    st.lists(st.integers(0, 40), min_size=2, max_size=2, unique=True).map(sorted),
)
def test_random_video_gives_exactly_the_expected_frames(
    tmp_path, video_format, frame_rate, first_tick, rotation, mirror, bounds
):
    suffix, encoder = video_format
    has_matrix = suffix in ("mp4", "mov", "mkv")
    has_start = suffix not in ("avi", "h264")
    path = write_numbered_video(
        tmp_path / f"a.{suffix}",
        40,
        frame_rate,
        rotation=rotation * has_matrix,
        mirror=mirror and has_matrix,
        first_tick=first_tick * has_start,
        **get_encoder_arguments(encoder),
    )
    start, stop = bounds
    for span in (Span(start, stop), create_span(start / frame_rate, stop / frame_rate)):
        span = span._replace(start=float(span.start), end=float(span.end))
        assert read_numbers(path, stop - start, span) == list(range(start, stop))
    assert read_timeline(Recording(path)).seconds == pytest.approx(40 / frame_rate, abs=2e-3)
    assert read_clip(path, 1).warning == ""


@pytest.mark.parametrize("encoder", ["h264", "h264_b", "hevc", "mpeg2"])
@pytest.mark.parametrize("first_ticks", [(0, 0), (0, 40), (30_000, 0), (2**33 // 3000 - 60, 0)])
def test_joined_recordings_continue_where_their_clock_restarts(tmp_path, encoder, first_ticks):
    parts = [
        write_numbered_video(
            tmp_path / f"{index}.ts",
            45,
            30,
            first_number=45 * index,
            first_tick=first_tick,
            **get_encoder_arguments(encoder),
        )
        for index, first_tick in enumerate(first_ticks)
    ]
    path = join_files(tmp_path / "joined.ts", *parts)
    assert read_timeline(Recording(path)).seconds == pytest.approx(3)
    assert read_numbers(path, 90) == list(range(90))
    assert read_numbers(path, 15, create_span(0.5, 1)) == list(range(15, 30))
    assert read_numbers(path, 30, create_span(1, 2)) == list(range(30, 60))


@pytest.mark.parametrize(
    "ticks",
    [[*range(100, 120), *range(113, 133)], [*range(100, 120), 0, *range(121, 140)]],
    ids=["clock_step", "single_outlier"],
)
def test_timestamps_that_step_back_between_keyframes_are_corrected(tmp_path, ticks):
    path = Path(write_numbered_video(tmp_path / "a.ts", 40, 30, **get_encoder_arguments("h264")))
    content = bytearray(path.read_bytes())
    for (position, _), tick in zip(list_packet_extents(path), ticks, strict=True):
        # A muxer rejects such timestamps. This is the field's layout in ISO/IEC 13818-1.
        value = 3000 * tick
        field = 0x21 << 32 | (value >> 15) << 17 | 1 << 16 | (value & 0x7FFF) << 1 | 1
        offset = content.index(b"\0\0\1\xe0", position) + 9
        content[offset : offset + 5] = field.to_bytes(5)
    path.write_bytes(content)
    assert read_timeline(Recording(str(path))).seconds == pytest.approx(40 / 30)
    assert read_numbers(path, 21, create_span(0.5, 1.2)) == list(range(15, 36))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("a.hevc", {"codec": "libx265", "options": {"x265-params": "vui-timing-info=0"}}),
        ("a.mjpeg", {"codec": "mjpeg", "pixel_format": "yuvj420p"}),
    ],
)
def test_raw_stream_without_frame_rate_uses_fps(tmp_path, name, arguments):
    path = write_numbered_video(tmp_path / name, 60, 30, **arguments)
    assert read_numbers(path, 30, create_span(0.5, 1.5), fps=30) == list(range(15, 45))
    assert read_numbers(path, 60) == list(range(60))
    with pytest.raises(UnreadableClipError, match="add an fps column"):
        read_clip(path, 4, create_span(0.5, 1.5))


def write_textured_video(path, encoder):
    """Moving noise, so that frames depend on their references and span several TS packets."""
    texture = (
        np.random.default_rng(0).integers(0, 255, (16, 64), np.uint8).repeat(4, 0).repeat(4, 1)
    )
    arguments = get_encoder_arguments(encoder)
    muxer_options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", options=muxer_options) as container:
        stream = container.add_stream(arguments["codec"], 30, arguments["options"])
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = 96, 64, "yuv420p"
        for number in range(60):
            image = texture[:, 2 * number :][:, :96] // 2 + draw_numbered_frame(number) // 2
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "gray")))
        container.mux(stream.encode())
    with av.open(str(path)) as container:
        return list(map(compute_checksum, container.decode(video=0)))


def compute_checksum(frame):
    return zlib.crc32(frame.to_ndarray(format="gray").tobytes())


def read_each_frame(path):
    """The checksum of each frame that is readable as a clip, by index, and the warnings."""
    indices = {create_span(index / 30, (index + 0.5) / 30): index for index in range(60)}
    results = read_clips(Recording(str(path)), set(indices), list, compute_checksum)
    clips = {indices[span]: clip for span, clip in results if not isinstance(clip, Exception)}
    checksums = {index: clip.frames[0] for index, clip in clips.items()}
    return checksums, {clip.warning for clip in clips.values()}


def remove_packet(source, target, removed_index):
    with av.open(str(source)) as input_container, av.open(str(target), "w") as output_container:
        stream = output_container.add_stream_from_template(input_container.streams.video[0])
        for index, packet in enumerate(input_container.demux(video=0)):
            if packet.size and index != removed_index:
                packet.stream = stream
                output_container.mux(packet)


@pytest.mark.parametrize(
    ("suffix", "encoder", "fault"),
    [
        *(("ts", name, "lost_bytes") for name in ("h264", "h264_b", "h264_open", "hevc", "mpeg2")),
        *(("mkv", name, "lost_frame") for name in ("h264", "h264_b", "hevc")),
        *(("mkv", name, "zeros") for name in ("h264_open", "hevc", "ffv1")),
        ("avi", "h264_b", "zeros"),
    ],
)
def test_corrupt_pixels_are_rejected_and_other_groups_still_read(tmp_path, suffix, encoder, fault):
    intact = tmp_path / f"intact.{suffix}"
    corrupt = tmp_path / f"corrupt.{suffix}"
    expected = write_textured_video(intact, encoder)
    content = intact.read_bytes()
    readable_counts = []
    for index, (position, size) in list(enumerate(list_packet_extents(intact)))[15:25]:
        if fault == "lost_frame":
            remove_packet(intact, corrupt, index)
        elif fault == "lost_bytes":
            offset = position + 188 * (size // 376)
            corrupt.write_bytes(content[:offset] + content[offset + 188 :])
        else:
            offset = position + size // 2
            corrupt.write_bytes(content[:offset] + bytes(9) + content[offset + 9 :])
        checksums, _ = read_each_frame(corrupt)
        assert set(checksums.values()) <= set(expected), index
        for frame_index in [*range(11), *range(31, 60)]:
            assert checksums[frame_index] == expected[frame_index], index
        readable_counts.append(len(checksums))
    assert min(readable_counts) < 52


@pytest.mark.parametrize(
    ("suffix", "encoder"),
    [("mkv", "h264"), ("mkv", "hevc"), ("mp4", "h264_b"), ("ts", "hevc"), ("avi", "mpeg4")],
)
def test_truncated_video_gives_its_complete_frames_and_a_warning(tmp_path, suffix, encoder):
    intact = tmp_path / f"intact.{suffix}"
    truncated = tmp_path / f"truncated.{suffix}"
    expected = write_textured_video(intact, encoder)
    for position, size in list_packet_extents(intact)[36:41]:
        truncated.write_bytes(intact.read_bytes()[: position + size // 2])
        [(_, clip)] = read_clips(Recording(str(truncated)), {Span()}, list, compute_checksum)
        assert 31 <= len(clip.frames) <= 40
        assert clip.frames == expected[: len(clip.frames)]
        assert f"truncated (cut short) after {len(clip.frames)} frames" in clip.warning


def test_frames_that_outgrow_the_limit_in_mid_stream_are_rejected(tmp_path):
    small = write_numbered_video(tmp_path / "small.ts", 30)
    wide = write_numbered_video(tmp_path / "wide.ts", 3, size=(8208, 16), first_tick=30)
    path = join_files(tmp_path / "a.ts", small, wide)
    assert read_numbers(path, 10, Span(0, 10)) == list(range(10))
    with pytest.raises(UnreadableClipError, match="8208x16; the limit is 8192"):
        read_clip(path, 4)


@pytest.fixture
def depth_camera_file(tmp_path):
    numbers = range(4)
    tracks = [
        ("COLOR", "mjpeg", "yuvj420p", [draw_numbered_frame(n) for n in numbers]),
        ("DEPTH", "ffv1", "gray16le", [draw_depth_frame(10 + n) for n in numbers]),
        ("IR", "ffv1", "gray16le", [draw_depth_frame(20 + n) for n in numbers]),
    ]
    return write_tracks(tmp_path / "camera.mkv", tracks)


@pytest.mark.parametrize(
    ("track", "sensor", "first_number"),
    [
        ("", "rgb", 0),
        ("", "depth", 10),
        ("", "kinect_infrared", 20),
        ("#ir", "depth", 20),
        ("#1", "camera", 10),
    ],
)
def test_track_is_chosen_by_cell_or_sensor_name(depth_camera_file, track, sensor, first_number):
    numbers = read_numbers(depth_camera_file + track, 4, sensor=sensor)
    assert numbers == list(range(first_number, first_number + 4))


def test_each_track_has_its_own_cache_key(depth_camera_file):
    recordings = [
        Recording(depth_camera_file, track=track, sensor=sensor)
        for track, sensor in (("", "rgb"), ("", "depth"), ("IR", "depth"))
    ]
    assert len({ref.key for ref in identify_clips(map(Source, recordings)).values()}) == 3


def test_unclear_track_is_rejected_or_reported(tmp_path, depth_camera_file):
    with pytest.raises(UnreadableClipError, match=r"#left names 0 .* #0 COLOR, #1 DEPTH, #2 IR"):
        read_clip(f"{depth_camera_file}#left", 4)
    path = write_numbered_video(tmp_path / "two.mkv", 4, second_stream=True)
    with pytest.raises(UnreadableClipError, match="which of its video tracks is ir"):
        read_clip(path, 4, sensor="ir")
    assert "2 video tracks, and #0 was read" in read_clip(path, 4, sensor="front").warning


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_thumbnail_track_is_skipped(tmp_path, suffix):
    thumbnail = ("", "mjpeg", "yuvj420p", [draw_numbered_frame(999)])
    video = ("", "libx264", "yuv420p", list(map(draw_numbered_frame, range(20))))
    path = write_tracks(tmp_path / f"a.{suffix}", [thumbnail, video])
    assert read_numbers(path, 20, sensor="ir") == list(range(20))


def test_recording_in_several_files_is_read_end_to_end(tmp_path, directory):
    for index, name in enumerate(["part_9.mp4", "part_10.mp4"]):
        path = write_numbered_video(tmp_path / "source" / name, 30, 30, first_number=30 * index)
        storage.copy(path, f"{directory}/parts/{name}")
    assert read_numbers(f"{directory}/parts", 60) == list(range(60))
    span = create_span(0.9, 1.1)
    assert read_numbers(f"{directory}/parts/part_*.MP4", 6, span) == list(range(27, 33))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.mp4", "2.mp4", "4.mp4"], "4.mp4 follows 2.mp4"),
        (["front_1.mp4", "rear_1.mp4"], r"such as DIRECTORY/front_\*.mp4"),
        (["20260101_120000.mp4", "20260101_130000.mp4"], "starts 3600 s after it"),
    ],
)
def test_videos_that_are_not_one_recording_are_rejected(tmp_path, names, message):
    for name in names:
        write_numbered_video(tmp_path / name, 2)
    with pytest.raises(UnreadableClipError, match=message):
        read_clip(tmp_path, 2)


def encode_hdr(nits, transfer):
    """The signal for display light in BT.2020, by the inverse equations of ITU-R BT.2100."""
    if transfer == 16:
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    luminance = nits @ [0.2627, 0.6780, 0.0593] / 1000
    scene = nits / 1000 * luminance ** (-0.2 / 1.2)
    upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


def write_hdr_video(path, signal, transfer, colorspace=9):
    pixels = np.broadcast_to(np.round(65535 * signal).astype(np.uint16), (64, 64, 3)).copy()
    frame = av.VideoFrame.from_ndarray(pixels, "rgb48le").reformat(
        format="yuv420p10le", dst_colorspace="bt2020", dst_color_range="MPEG"
    )
    frame.colorspace = colorspace
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"crf": "1"})
        codec = stream.cctx
        codec.width, codec.height, codec.pix_fmt = 64, 64, "yuv420p10le"
        codec.colorspace, codec.color_primaries, codec.color_trc = colorspace, 9, transfer
        container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("transfer", [16, 18], ids=["pq", "hlg"])
def test_hdr_video_has_the_colors_of_its_standard_original(tmp_path, transfer):
    bt709_to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]

    def read_color(light):
        signal = encode_hdr(203 * (bt709_to_bt2020 @ light), transfer)
        path = write_hdr_video(tmp_path / "a.mp4", signal, transfer)
        return read_clip(path, 1).decode_frames()[0][20, 20].astype(int)

    for color in ([30, 30, 30], [180, 60, 50], [70, 160, 90], [80, 100, 185]):
        np.testing.assert_allclose(read_color((np.array(color) / 255) ** 2.4), color, atol=5)
    white, highlight = (read_color(np.full(3, level))[0] for level in (1.0, 4.0))
    assert 215 < white < highlight - 10 < 245


def test_unusual_color_matrix_is_read_or_named(tmp_path):
    gray = np.full(3, 0.5)
    expected = read_clip(write_hdr_video(tmp_path / "a.mp4", gray, 18), 1).frames
    assert read_clip(write_hdr_video(tmp_path / "b.mp4", gray, 18, 10), 1).frames == expected
    with pytest.raises(UnreadableClipError, match="ICtCp"):
        read_clip(write_hdr_video(tmp_path / "c.mp4", gray, 16, 14), 1)
