"""Generated clips for the demo: a disc over a still background, seen by three cameras.

The classes come in pairs that are each other played backwards, so only the order of the frames
tells a pair apart. The sensors differ in frame rate, bit depth and codec, as real ones do.
A wristband that moves with the disc has no labels in train: it learns from the RGB camera.
"""

import csv
import io
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import NamedTuple

import av
import cv2
import numpy as np

from cm2ray import storage
from cm2ray.processors import count_cores

DEMO_VERSION = 1
CLIPS_PER_CLASS = {"train": 36, "val": 8, "test": 12}
UNLABELLED_PAIRS_PER_CLASS = 16

# The change of x, y and radius over a clip, as fractions of the frame size.
_MOTIONS = {
    "moving_left": (-0.45, 0, 0),
    "moving_right": (0.45, 0, 0),
    "moving_up": (0, -0.45, 0),
    "moving_down": (0, 0.45, 0),
    "coming_closer": (0, 0, 0.14),
    "moving_away": (0, 0, -0.14),
}


class _Encoding(NamedTuple):
    fps: int
    suffix: str
    codec: str
    pixel_format: str


class _Appearance(NamedTuple):
    background: np.ndarray
    disc_color: np.ndarray | float
    dtype: type


class _Row(NamedTuple):
    """A manifest's cells other than its paths, and the frames or samples of each sensor."""

    cells: dict[str, str]
    recordings: dict[str, np.ndarray]


_SENSORS = {
    "rgb": _Encoding(12, "mp4", "libx264", "yuv420p"),
    "ir": _Encoding(16, "mkv", "ffv1", "gray"),
    "depth": _Encoding(10, "mkv", "ffv1", "gray16le"),
}
_FRAME_SIZE = 64
_WRISTBAND = "wristband"
_WRISTBAND_HEADER = "time (ms),acc_x (g),acc_y (g),acc_z (g)"
_WRISTBAND_SAMPLE_RATE = 50
# x264 picks assembly routines by CPU, and with AVX-512 its output varies between runs. Its C code
# is the same on every CPU.
_CODEC_OPTIONS = {"libx264": {"x264-params": "asm=0"}}


def write_video(uri: str, frames: np.ndarray, fps: int, codec: str, pixel_format: str) -> None:
    """Encode uint8 RGB ``(T, H, W, 3)``, or gray ``(T, H, W)`` of 8 or 16 bits."""
    if frames.ndim == 4:
        input_format = "rgb24"
    elif frames.dtype == np.uint8:
        input_format = "gray"
    else:
        input_format = "gray16le"
    content = io.BytesIO()
    container_format = "matroska" if uri.endswith(".mkv") else uri.rpartition(".")[2]
    with av.open(
        content, "w", container_format, container_options={"fflags": "+bitexact"}
    ) as container:
        stream = container.add_stream(codec, fps, {"threads": "1"} | _CODEC_OPTIONS.get(codec, {}))
        assert isinstance(stream, av.VideoStream)
        stream.cctx.height, stream.cctx.width = frames.shape[1:3]
        stream.cctx.pix_fmt = pixel_format
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, input_format)))
        container.mux(stream.encode())
    storage.write_bytes(uri, content.getvalue())


def render_clip(label: str, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """One clip's frames for each sensor."""
    midpoint = np.array([*rng.uniform(0.38, 0.62, 2), rng.uniform(0.13, 0.17)])
    motion = np.array(_MOTIONS[label]) * rng.uniform(0.8, 1.1)
    seconds = rng.uniform(1.1, 1.6)
    y, x = (np.mgrid[:_FRAME_SIZE, :_FRAME_SIZE] + 0.5) / _FRAME_SIZE

    def draw_background(low: float, high: float, *channels: int) -> np.ndarray:
        return cv2.resize(rng.uniform(low, high, (4, 4, *channels)), (_FRAME_SIZE, _FRAME_SIZE))

    appearances = {
        "rgb": _Appearance(draw_background(30, 110, 3), rng.uniform(150, 255, 3), np.uint8),
        "ir": _Appearance(draw_background(20, 70), rng.uniform(150, 230), np.uint8),
        "depth": _Appearance(draw_background(2400, 2700), rng.uniform(900, 1400), np.uint16),
    }
    clips = {}
    for name, (background, disc_color, dtype) in appearances.items():
        times = np.linspace(-0.5, 0.5, round(seconds * _SENSORS[name].fps))
        disc_x, disc_y, radius = (midpoint + times[:, None] * motion).T[..., None, None]
        coverage = np.clip((radius - np.hypot(x - disc_x, y - disc_y)) * _FRAME_SIZE + 0.5, 0, 1)
        coverage = coverage[..., None] if background.ndim == 3 else coverage
        clips[name] = (coverage * disc_color + (1 - coverage) * background).astype(dtype)
    return clips


def render_wristband(label: str, seconds: float, rng: np.random.Generator) -> np.ndarray:
    """Rows of a timestamp in milliseconds and an acceleration, with uneven steps and gravity."""
    sample_count = round(seconds * _WRISTBAND_SAMPLE_RATE)
    jitter = rng.uniform(0, 0.4, sample_count)
    times = (np.arange(sample_count) + jitter) / _WRISTBAND_SAMPLE_RATE
    direction = np.sign(_MOTIONS[label]) * rng.uniform(0.3, 0.6)
    # The hand speeds up and then brakes.
    movement = np.sin(2 * np.pi * times / seconds)[:, None] * direction
    gravity = rng.normal([0, -1, 0], 0.1)
    noise = rng.normal(0, 0.05, movement.shape)
    return np.column_stack([1000 * times, gravity + movement + noise])


def _render_recordings(
    label: str, sensors: Collection[str], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    clips = render_clip(label, rng)
    recordings = {name: frames for name, frames in clips.items() if name in sensors}
    if _WRISTBAND in sensors:
        seconds = len(clips["rgb"]) / _SENSORS["rgb"].fps
        # The cameras' clips do not depend on whether there is a wristband.
        recordings[_WRISTBAND] = render_wristband(label, seconds, rng.spawn(1)[0])
    return recordings


def _render_rows(
    clips_per_class: dict[str, int], pairs_per_class: int, all_sensors: list[str]
) -> Iterator[_Row]:
    rng = np.random.default_rng(DEMO_VERSION)
    for split, count in clips_per_class.items():
        sensors = _SENSORS if split == "train" else all_sensors
        for number, label in product(range(count), _MOTIONS):
            cells = {"clip_id": f"{split}_{label}_{number}", "label": label, "split": split}
            yield _Row(cells, _render_recordings(label, sensors, rng))
    for number, label in enumerate(list(_MOTIONS) * pairs_per_class):
        cells = {"clip_id": f"pair_{number}", "split": "train"}
        yield _Row(cells, _render_recordings(label, ("rgb", _WRISTBAND), rng))


def _write_wristband(uri: str, samples: np.ndarray) -> None:
    text = io.StringIO()
    np.savetxt(text, samples, "%.3f", ",", header=_WRISTBAND_HEADER, comments="")
    storage.write_bytes(uri, text.getvalue().encode())


def _write_recordings(directory: str, row: _Row) -> dict[str, str]:
    """Returns the row's cells, with each sensor's path relative to ``directory``."""
    paths = {}
    for name, content in row.recordings.items():
        stem = f"{name}/{row.cells['clip_id']}"
        if name == _WRISTBAND:
            paths[name] = f"{stem}.csv"
            _write_wristband(f"{directory}/{paths[name]}", content)
        else:
            fps, suffix, codec, pixel_format = _SENSORS[name]
            paths[name] = f"{stem}.{suffix}"
            write_video(f"{directory}/{paths[name]}", content, fps, codec, pixel_format)
    return row.cells | paths


def generate_dataset(
    directory: str, clips_per_class: dict[str, int] = CLIPS_PER_CLASS, pairs_per_class: int = 0
) -> str:
    """Write the clips and then their manifest, unless it exists. Returns the manifest's URI.

    ``pairs_per_class`` adds the wristband: to val and test, and in unlabelled training rows.
    """
    manifest = f"{directory}/manifest.csv"
    if storage.exists(manifest):
        return manifest
    sensors = [*_SENSORS, _WRISTBAND] if pairs_per_class else list(_SENSORS)
    rows = _render_rows(clips_per_class, pairs_per_class, sensors)
    table = io.StringIO()
    writer = csv.DictWriter(table, ["clip_id", "label", "split", *sensors], lineterminator="\n")
    writer.writeheader()
    with ThreadPoolExecutor(count_cores()) as executor:
        writer.writerows(executor.map(partial(_write_recordings, directory), rows))
    storage.write_bytes(manifest, table.getvalue().encode())
    return manifest
