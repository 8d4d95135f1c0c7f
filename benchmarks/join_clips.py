"""Join a manifest's clips into one recording for each subject and sensor, with rest between them.

python benchmarks/join_clips.py MANIFEST OUTPUT [--sensors skeleton imu] [--height 120]

OUTPUT/recordings.csv lists the recordings with their annotation files and their clips' splits.
"""

import argparse
import random
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np

from cm2ray.data.manifest import Manifest
from cm2ray.data.manifest_reading import read_manifest
from cm2ray.data.rows import Clip
from cm2ray.data.timing import Annotation
from cm2ray.signals.clip_reading import read_clips
from cm2ray.signals.csv_format import format_csv
from cm2ray.signals.durations import read_duration
from cm2ray.signals.pixels import extract_readings
from cm2ray.signals.recordings import Source
from cm2ray.signals.series import Series
from cm2ray.signals.series_reading import read_series
from cm2ray.signals.spans import UnreadableClipError

MIN_REST_SECONDS = 1
MAX_REST_SECONDS = 3
# The noise at rest is this quantile of a channel's changes from sample to sample in the clips.
NOISE_QUANTILE = 0.1


class Schedule(NamedTuple):
    """Each clip's range in a recording of ``seconds``, which starts and ends with rest."""

    annotations: list[Annotation]
    seconds: float


def plan_schedule(clips: list[Clip], manifest: Manifest, rng: random.Random) -> Schedule:
    """A clip lasts as long as its first sensor's file. Other sensors are stretched to fit."""
    sensor = manifest.modalities[0]
    annotations = []
    seconds = rng.uniform(MIN_REST_SECONDS, MAX_REST_SECONDS)
    for clip in clips:
        duration = read_duration(clip.sources[sensor].recording, manifest.kinds[sensor])
        if duration is None:
            raise SystemExit(f"row {clip.row}: {sensor} has no timestamps")
        annotations.append(Annotation(round(seconds, 3), round(seconds + duration, 3), clip.label))
        seconds += duration + rng.uniform(MIN_REST_SECONDS, MAX_REST_SECONDS)
    return Schedule(annotations, seconds)


def read_table_clip(source: Source) -> Series:
    [(_, series)] = read_series(source.recording, {source.span})
    if isinstance(series, UnreadableClipError):
        raise series
    return series


def generate_rest(last_row: np.ndarray, next_row: np.ndarray, interval: float) -> np.ndarray:
    """The rows between two rows of a time and channels, on a smooth curve."""
    step_count = round((next_row[0] - last_row[0]) / interval)
    fractions = np.arange(1, step_count)[:, None] / step_count
    weights = (1 - np.cos(np.pi * fractions)) / 2
    times = last_row[0] + fractions * (next_row[0] - last_row[0])
    values = last_row[1:] + weights * (next_row[1:] - last_row[1:])
    return np.hstack([times, values])


def join_tables(sources: list[Source], schedule: Schedule, path: Path, seed: int) -> None:
    clips = [read_table_clip(source) for source in sources]
    parts = []
    for series, (start, end, _) in zip(clips, schedule.annotations, strict=True):
        fractions = (series.timestamps - series.start) / series.seconds
        parts.append(np.column_stack([start + fractions * (end - start), series.values]))
    steps = np.concatenate([np.abs(np.diff(part, axis=0)) for part in parts])
    interval = np.median(steps[:, 0])
    noise_scales = np.nanquantile(steps[:, 1:], NOISE_QUANTILE, axis=0)
    first_row = np.append(0, parts[0][0, 1:])
    last_row = np.append(schedule.seconds, parts[-1][-1, 1:])

    rng = np.random.default_rng(seed)
    rows = [first_row[None]]
    for part, next_part in pairwise([first_row[None], *parts, last_row[None]]):
        rest = generate_rest(part[-1], next_part[0], interval)
        rest[:, 1:] += rng.normal(0, noise_scales, rest[:, 1:].shape)
        rows += [rest, next_part]
    names = [f"{name} ({unit})" if unit else name for name, unit in clips[0].channels]
    header = ",".join(["time", *names])
    np.savetxt(path, np.concatenate(rows), "%.4f", ",", header=header, comments="")


def read_video_clip(source: Source, height: int | None) -> list[np.ndarray]:
    """Frames of uint16 readings, or of uint8 RGB."""

    def convert_frame(frame: av.VideoFrame) -> np.ndarray:
        pixels = extract_readings(frame)
        # An average of depth readings would put false ones around each object.
        interpolation = cv2.INTER_NEAREST
        if pixels is None:
            pixels = frame.to_ndarray(format="rgb24")
            interpolation = cv2.INTER_AREA
        if height is None:
            return pixels
        width = 2 * round(frame.width * height / frame.height / 2)
        return cv2.resize(pixels, (width, height), interpolation=interpolation)

    [(_, decoded)] = read_clips(source.recording, {source.span}, list, convert_frame)
    if isinstance(decoded, UnreadableClipError):
        raise decoded
    return decoded.frames


def blend_frames(last_frame: np.ndarray, next_frame: np.ndarray, fraction: float) -> np.ndarray:
    """Colors cross-fade. Readings cut to the next frame in the middle of the rest."""
    if last_frame.dtype == np.uint8:
        return cv2.addWeighted(last_frame, 1 - fraction, next_frame, fraction, 0)
    return last_frame if fraction < 0.5 else next_frame


def generate_frames(
    sources: list[Source], schedule: Schedule, frame_rate: int, height: int | None
) -> Iterator[np.ndarray]:
    last_frame = None
    frame_count = 0
    for source, (start, end, _) in zip(sources, schedule.annotations, strict=True):
        frames = read_video_clip(source, height)
        if last_frame is None:
            last_frame = frames[0]
        first_index = round(start * frame_rate)
        for fraction in np.linspace(0, 1, first_index - frame_count):
            yield blend_frames(last_frame, frames[0], fraction)
        frame_count = round(end * frame_rate)
        positions = (np.arange(first_index, frame_count) / frame_rate - start) / (end - start)
        indices = np.round(positions * len(frames)).clip(0, len(frames) - 1).astype(int)
        yield from (frames[index] for index in indices)
        last_frame = frames[-1]
    for _ in range(frame_count, round(schedule.seconds * frame_rate)):
        yield last_frame


def join_videos(sources: list[Source], schedule: Schedule, path: Path, height: int | None) -> None:
    """Write FFV1 for 16 bits and H.264 for colors, at the first clip's frame rate."""
    first_frames = read_video_clip(sources[0], height)
    start, end, _ = schedule.annotations[0]
    frame_rate = round(len(first_frames) / (end - start))
    with av.open(path, "w") as container:
        if first_frames[0].dtype == np.uint16:
            array_format = "gray16le"
            stream = container.add_stream("ffv1", frame_rate)
            stream.cctx.pix_fmt = "gray16le"
        else:
            array_format = "rgb24"
            options = {"crf": "17", "preset": "veryfast"}
            stream = container.add_stream("libx264", frame_rate, options)
            stream.cctx.pix_fmt = "yuv420p"
        stream.cctx.height, stream.cctx.width = first_frames[0].shape[:2]
        for pixels in generate_frames(sources, schedule, frame_rate, height):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, array_format)))
        container.mux(stream.encode())


def write_recording(
    clips: list[Clip], manifest: Manifest, name: str, arguments: argparse.Namespace
) -> list[str]:
    """Returns the relative paths of the annotation file and of each sensor's file."""
    rng = random.Random(f"{arguments.seed} {name}")
    shuffled_clips = rng.sample(clips, len(clips))
    schedule = plan_schedule(shuffled_clips, manifest, rng)
    paths = [f"annotations/{name}.csv"]
    annotation_table = format_csv([Annotation._fields, *schedule.annotations], "\n")
    (arguments.output / paths[0]).write_text(annotation_table)
    for sensor in manifest.modalities:
        sources = [clip.sources[sensor] for clip in shuffled_clips]
        if manifest.kinds[sensor] == "video":
            paths.append(f"{sensor}/{name}.mkv")
            join_videos(sources, schedule, arguments.output / paths[-1], arguments.height)
        else:
            paths.append(f"{sensor}/{name}.csv")
            join_tables(sources, schedule, arguments.output / paths[-1], rng.getrandbits(32))
    return paths


def get_group(clip: Clip) -> tuple[str, str]:
    return clip.split, clip.subject


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", help="labelled clips, each an entire video or table")
    parser.add_argument("output", type=Path)
    parser.add_argument("--sensors", nargs="+", help="all of the manifest's by default")
    parser.add_argument("--height", type=int, help="the videos' height in pixels, an even number")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    manifest = read_manifest(arguments.manifest, arguments.sensors)
    manifest.raise_on_problems(manifest.problems)
    sensors = manifest.modalities
    if "audio" in manifest.kinds.values():
        raise SystemExit("audio cannot be joined; name the other sensors with --sensors")
    for directory in ("annotations", *sensors):
        (arguments.output / directory).mkdir(parents=True, exist_ok=True)
    complete_clips = [clip for clip in manifest.clips if clip.sources.keys() >= set(sensors)]
    if skipped_count := len(manifest.clips) - len(complete_clips):
        print(f"{skipped_count} clips lack a sensor, and are skipped")
    rows = [["clip_id", "subject", "split", "annotations", *sensors]]
    for (split, subject), clips in groupby(sorted(complete_clips, key=get_group), get_group):
        name = f"{split}_{subject}" if subject else split
        paths = write_recording(list(clips), manifest, name, arguments)
        rows.append([name, subject, split, *paths])
    (arguments.output / "recordings.csv").write_text(format_csv(rows, "\n"))
    print(f"Wrote {len(rows) - 1} recordings to {arguments.output / 'recordings.csv'}")


if __name__ == "__main__":
    main()
