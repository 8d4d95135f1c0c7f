"""A timeline's accuracy on a manifest's clips, once they are joined into one recording.

python benchmarks/joined.py MODEL MANIFEST [SPLIT ...]
"""

import random
import sys
import tempfile
import time

import numpy as np

from cm2ray import Recognizer
from cm2ray.data.demo import write_video
from cm2ray.data.manifest_reading import read_manifest
from cm2ray.data.rows import Clip
from cm2ray.signals.clip_reading import read_timeline
from cm2ray.signals.pixels import is_16_bit_format
from cm2ray.signals.video import decode_video


def list_clip_uris(clips: list[Clip], sensor: str) -> list[str]:
    return [clip.sources[sensor].recording.uri for clip in clips]


def join_videos(uris: list[str], durations: list[float], path: str) -> None:
    """Write the videos losslessly at the first one's frame rate, resampled to ``durations``."""
    first_frames = list(decode_video(uris[0]))
    frame_rate = round(len(first_frames) / durations[0])
    is_16_bit = is_16_bit_format(first_frames[0].format)
    array_format = "gray16le" if is_16_bit else "rgb24"
    frame_counts = np.diff(np.round(np.cumsum([0, *durations]) * frame_rate)).astype(int)
    arrays = []
    for uri, frame_count in zip(uris, frame_counts, strict=True):
        frames = list(decode_video(uri))
        for index in range(frame_count):
            frame = frames[int((index + 0.5) * len(frames) / frame_count)]
            arrays.append(frame.to_ndarray(format=array_format))
    write_video(path, np.stack(arrays), frame_rate, "ffv1", "gray16le" if is_16_bit else "bgr0")


def print_accuracy(
    recognizer: Recognizer, clips: list[Clip], durations: list[float], paths: dict[str, str]
) -> None:
    """Compare separate clips with the timeline of the joined recordings in ``paths``."""
    expected_labels = np.array([clip.label for clip in clips])
    clip_uris = {sensor: list_clip_uris(clips, sensor) for sensor in paths}
    predictions = recognizer.predict_batch(**clip_uris)
    clip_accuracy = np.mean([prediction.label for prediction in predictions] == expected_labels)

    start_time = time.perf_counter()
    timeline = recognizer.timeline(**paths)
    speed = timeline.seconds / (time.perf_counter() - start_time)
    midpoints = np.cumsum(durations) - np.divide(durations, 2)
    labels = np.array(
        [next(segment.label for segment in timeline if segment.end > point) for point in midpoints]
    )
    print(
        f"{'+'.join(paths)}: clips {clip_accuracy:.1%}, "
        f"midpoints {np.mean(labels == expected_labels):.1%} "
        f"with {np.mean(labels == timeline.unknown_label):.1%} unknown, {speed:.1f}x real time"
    )


def main(model_path: str, manifest_path: str, *splits: str) -> None:
    recognizer = Recognizer.load(model_path)
    sensors = recognizer.modalities
    manifest = read_manifest(manifest_path, sensors)
    clips = [clip for clip in manifest.clips if clip.split in (splits or ("val", "test"))]
    random.Random(0).shuffle(clips)
    durations = [read_timeline(clip.sources[sensors[0]].recording).seconds for clip in clips]
    with tempfile.TemporaryDirectory() as directory:
        paths = {sensor: f"{directory}/{index}.mkv" for index, sensor in enumerate(sensors)}
        for sensor, path in paths.items():
            join_videos(list_clip_uris(clips, sensor), durations, path)
            print_accuracy(recognizer, clips, durations, {sensor: path})
        if len(sensors) > 1:
            print_accuracy(recognizer, clips, durations, paths)


if __name__ == "__main__":
    main(*sys.argv[1:])
