"""Directories of frames and TIFF stacks as cameras and renderers write them."""

from datetime import datetime, timedelta

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from camera_files import draw_depth_frame, read_clip, read_numbers
from PIL import Image, ImageOps
from support import draw_numbered_frame, read_frame_number

from cm2ray import storage
from cm2ray.signals.settings import ClipFormat
from cm2ray.signals.spans import Span, UnreadableClipError
from cm2ray.signals.video_signal import VideoSignal

DEPTH_FRAMES = np.array(list(map(draw_depth_frame, range(12))))
NUMBERS = list(range(12))


def write_frames(directory, names):
    for number, name in enumerate(names):
        content = cv2.imencode(name[name.rindex(".") :], draw_numbered_frame(number))[1]
        storage.write_bytes(f"{directory}/{name}", content.tobytes())


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_as_pillow_does(tmp_path, suffix, orientation):
    pixels = np.kron(np.arange(9).reshape(3, 3) * 30, np.ones((16, 24))).astype(np.uint8)
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).save(tmp_path / f"1.{suffix}", exif=exif)
    with Image.open(tmp_path / f"1.{suffix}") as image:
        expected = np.array(ImageOps.exif_transpose(image).resize((3, 3), Image.NEAREST))
    [frame] = read_clip(tmp_path, 1).decode_frames()
    np.testing.assert_allclose(frame[8::16, 8::16, 0], expected, atol=4)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "bmp", "webp", "pgm"])
@pytest.mark.parametrize("fraction", [0, 0.6, 0.85])
def test_half_written_image_fails_only_its_clips(tmp_path, suffix, fraction):
    write_frames(tmp_path, [f"img_{number + 1:05}.{suffix}" for number in NUMBERS])
    path = tmp_path / f"img_00006.{suffix}"
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    assert read_numbers(tmp_path, 5, Span(0, 5)) == NUMBERS[:5]
    # Two samples of twelve frames are frames 3 and 9.
    with pytest.raises(UnreadableClipError, match=f"img_00006.{suffix}: "):
        read_clip(tmp_path, 2 if suffix in ("jpg", "png") else 12)


def test_jpeg_with_data_after_its_end_marker_is_read(directory):
    write_frames(directory, ["1.jpg", "2.jpg"])
    content = storage.read_bytes(f"{directory}/2.jpg")
    storage.write_bytes(f"{directory}/2.jpg", content + b"metadata of a phone")
    assert read_numbers(directory, 2) == [0, 1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "lzw"},
        {"byteorder": ">"},
        {"bigtiff": True, "tile": (32, 32)},
        {"imagej": True, "truncate": True},
    ],
    ids=str,
)
def test_tiff_stack_gives_every_page(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", DEPTH_FRAMES, **options)
    assert read_numbers(tmp_path / "a.tif", 12) == NUMBERS
    assert read_numbers(tmp_path / "a.tif", 3, Span(0.2, 0.5, "seconds"), fps=10) == [2, 3, 4]
    assert read_clip(tmp_path / "a.tif", 1).warning == ""


def test_tiff_stacks_in_parts_truncated_or_with_channels(tmp_path):
    for index in range(2):
        pages = [Image.fromarray(frame) for frame in DEPTH_FRAMES[6 * index :][:6]]
        pages[0].save(tmp_path / f"part_{index}.tif", save_all=True, append_images=pages[1:])
    assert read_numbers(tmp_path, 12) == NUMBERS
    with tifffile.TiffFile(tmp_path / "part_1.tif") as file:
        offset = file.pages[4].offset
    (tmp_path / "part_1.tif").write_bytes((tmp_path / "part_1.tif").read_bytes()[:offset])
    assert read_numbers(tmp_path, 10) == NUMBERS[:10]
    assert read_clip(tmp_path, 1).warning == "part_1.tif is truncated (cut short) after 4 frames"
    channels = DEPTH_FRAMES.reshape(6, 2, 64, 96)
    tifffile.imwrite(tmp_path / "a.tif", channels, imagej=True, metadata={"axes": "TCYX"})
    with pytest.raises(UnreadableClipError, match="axes TCYX"):
        read_clip(tmp_path / "a.tif", 4)


def repeat_channels(frame, count=3):
    return np.dstack([frame] * count)


def write_exr(path, pixels):
    path.write_bytes(imagecodecs.exr_encode(pixels))


@pytest.mark.parametrize(
    ("suffix", "write_image", "convert"),
    [
        ("png", cv2.imwrite, repeat_channels),
        ("png", cv2.imwrite, lambda frame: repeat_channels(frame, 4)),
        ("pgm", cv2.imwrite, lambda frame: frame),
        ("tif", cv2.imwrite, repeat_channels),
        ("tif", cv2.imwrite, lambda frame: frame.astype(np.int32)),
        ("tif", cv2.imwrite, lambda frame: frame.astype(np.float32) / 1000),
        ("tif", tifffile.imwrite, lambda frame: (frame / 1000).astype(">f8")),
        ("tif", tifffile.imwrite, lambda frame: frame.astype(np.float32)),
        ("exr", write_exr, lambda frame: frame.astype(np.float32) / 1000),
        ("exr", write_exr, lambda frame: repeat_channels(frame.astype(np.float32) / 1000)),
    ],
)
def test_depth_images_keep_their_millimeters(tmp_path, suffix, write_image, convert):
    for number, frame in enumerate(DEPTH_FRAMES):
        write_image(tmp_path / f"{number}.{suffix}", convert(frame))
    assert read_clip(tmp_path, 1).is_16_bit
    assert read_numbers(tmp_path, 12) == NUMBERS


def test_invalid_float_depth_is_no_reading(tmp_path):
    meters = np.array([[np.nan, np.inf, -1], [1e10, 0, 65.5], [0.0014, 2.55, 1.1]], np.float32)
    tifffile.imwrite(tmp_path / "1.tif", meters.repeat(16, 0).repeat(16, 1))
    [frame] = read_clip(tmp_path, 1).decode_frames()
    assert frame[8::16, 8::16].tolist() == [[0, 0, 0], [0, 0, 65500], [1, 2550, 1100]]


def test_16_bit_color_stays_color_through_a_black_frame(tmp_path):
    for number, red in enumerate([0, 51_400]):
        cv2.imwrite(tmp_path / f"{number}.png", np.full((48, 48, 3), [0, 0, red], np.uint16))
    colors = [frame[0, 0] for frame in read_clip(tmp_path, 2).decode_frames()]
    np.testing.assert_allclose(colors, [[0, 0, 0], [200, 0, 0]], atol=3)


@pytest.mark.parametrize("mode", ["1", "P", "RGB", "RGBA", "LA"])
def test_8_bit_tiff_modes_are_read(tmp_path, mode):
    Image.fromarray(draw_numbered_frame(1234)).convert(mode).save(tmp_path / "1.tif")
    assert read_frame_number(read_clip(tmp_path, 1).decode_frames()[0]) == 1234


def test_big_endian_and_three_channel_arrays_equal_native_ones():
    signal = VideoSignal(ClipFormat(4, 28))
    expected = signal.convert_array(DEPTH_FRAMES)
    assert signal.convert_array(DEPTH_FRAMES.astype(">u2")) == expected
    assert signal.convert_array(DEPTH_FRAMES[..., None].repeat(3, -1)) == expected


@pytest.mark.parametrize(
    "format_name",
    [
        lambda milliseconds: f"{1_500_000_000.8 + milliseconds / 1000:.6f}.png",
        lambda milliseconds: f"{round(1_500_000_000.8 + milliseconds / 1000, 3)}.png",
        lambda milliseconds: f"cam0_{1_500_000_000_800 + milliseconds}.png",
        lambda milliseconds: f"{(1_500_000_000_800 + milliseconds) * 10**6}.png",
        lambda milliseconds: f"{9.8 + milliseconds / 1000:.3f}.png",
        lambda milliseconds: f"{milliseconds}_{1_500_000_000_800 + milliseconds}.png",
        lambda milliseconds: (
            datetime(2026, 12, 31, 23, 59, 59, 800_000) + timedelta(milliseconds=milliseconds)
        ).strftime("%Y-%m-%d_%H-%M-%S.%f.png"),
    ],
)
def test_frames_named_by_time_use_those_times(tmp_path, format_name):
    write_frames(tmp_path, list(map(format_name, [0, 34, 70, 100, 250, 281, 320, 400])))
    assert read_numbers(tmp_path, 8) == NUMBERS[:8]
    assert read_numbers(tmp_path, 3, Span(0.09, 0.3, "seconds")) == [3, 4, 5]


def test_two_cameras_named_by_time_are_not_interleaved(tmp_path):
    write_frames(tmp_path, [f"cam{n % 2}_{1_500_000_000_000 + 17 * n}.png" for n in range(6)])
    with pytest.raises(UnreadableClipError, match="more than one series"):
        read_clip(tmp_path, 3)
    assert read_numbers(tmp_path / "cam1_*", 3) == [1, 3, 5]


def test_pattern_picks_one_series(directory):
    write_frames(directory, [f"[a] img_{number}.jpg" for number in NUMBERS])
    write_frames(directory, [f"flow_x_{number}.jpg" for number in range(11)][::-1])
    assert read_numbers(f"{directory}/[a] img_*.jpg", 12) == NUMBERS
    with pytest.raises(UnreadableClipError, match="no such file"):
        read_clip(f"{directory}/depth_*.jpg", 1)
