"""Augmented training clips per CPU-second against other readers, and the time spent waiting for S3.

A clip is 8 frames at 224 from 3 s, with jitter, a random crop and a random gain. The baselines do
that in a DataLoader worker, with one thread and the same OpenCV calls as cm2ray. torchcodec needs
FFmpeg's libraries.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
import torch
from common import CLIP_SECONDS, FPS, get_cpu_seconds, write_recording
from torch.utils.data import DataLoader, Dataset

from cm2ray import storage
from cm2ray.data.batches import BatchPlan, BatchSource, Column
from cm2ray.networks.pytorchvideo_hub import import_hub
from cm2ray.runtime.batch_streaming import stream_batches
from cm2ray.runtime.cluster import connect_to_cluster
from cm2ray.signals.preprocess import sample_view
from cm2ray.signals.readers import ClipReader
from cm2ray.signals.recordings import Recording, Source, group_by_recording, identify_clips
from cm2ray.signals.settings import Augmentation, ClipFormat
from cm2ray.signals.spans import Span, sample_frames
from cm2ray.signals.store import ClipStore
from cm2ray.signals.video_signal import VideoSignal
from cm2ray.training.prefetch import prefetch_batches

cv2.setNumThreads(1)

RECORDING_MINUTES = 2
EPOCHS = 100
BATCH_SIZE = 8
CLIP_COUNT = 60 * RECORDING_MINUTES // CLIP_SECONDS
FRAMES_PER_CLIP = CLIP_SECONDS * FPS
PRECUT_SIZE = (456, 256)

ReadFrames = Callable[[str, list[int]], np.ndarray]


def read_with_torchcodec(path: str, indices: list[int]) -> np.ndarray:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, dimension_order="NHWC", seek_mode="approximate")
    return decoder.get_frames_at(indices).data.numpy()


def read_with_decord(path: str, indices: list[int]) -> np.ndarray:
    import decord

    return decord.VideoReader(path, num_threads=1).get_batch(indices).asnumpy()


def read_with_pytorchvideo(path: str, indices: list[int]) -> np.ndarray:
    import_hub()  # Imports fvcore, which pytorchvideo.data needs too.
    from pytorchvideo.data.encoded_video import EncodedVideo

    video = EncodedVideo.from_path(path, decode_audio=False)
    frames = video.get_clip(indices[0] / FPS, (indices[-1] + 0.5) / FPS)["video"]
    offsets = np.minimum(np.subtract(indices, indices[0]), frames.shape[1] - 1)
    return frames[:, offsets].permute(1, 2, 3, 0).byte().numpy()


BASELINE_READERS = {
    "torchcodec": read_with_torchcodec,
    "decord": read_with_decord,
    "pytorchvideo": read_with_pytorchvideo,
}


class BaselineDataset(Dataset):
    def __init__(self, read_frames: ReadFrames, sources: list[Source]) -> None:
        self._read_frames = read_frames
        self._sources = sources

    def __getitem__(self, index: int) -> np.ndarray:
        rng = np.random.default_rng(index)
        recording, span = self._sources[rng.integers(len(self._sources))]
        view = sample_view(Augmentation(), rng)
        first_frame = round(span.start * FPS)
        indices = sample_frames(range(first_frame, first_frame + FRAMES_PER_CLIP), 8, rng.random())
        frames = self._read_frames(recording.uri, indices)
        top, _, height, _ = view.get_crop_box(frames.shape[1])
        _, left, _, width = view.get_crop_box(frames.shape[2])
        crops = frames[:, top : top + height, left : left + width]
        resized = (cv2.resize(crop, (224, 224)) for crop in crops)
        return np.stack([cv2.convertScaleAbs(frame, alpha=view.gain) for frame in resized])


class Throughput(NamedTuple):
    clips_per_cpu_second: float
    clips_per_second: float


def measure_throughput(
    batch_sizes: Iterator[int], warmup_seconds: float, seconds: float
) -> Throughput:
    def count_clips(duration: float) -> int:
        deadline = time.perf_counter() + duration
        clip_count = 0
        while time.perf_counter() < deadline:
            clip_count += next(batch_sizes)
        return clip_count

    # The first batch includes the readers' start.
    next(batch_sizes)
    count_clips(warmup_seconds)
    start_cpu_seconds = get_cpu_seconds()
    start_time = time.perf_counter()
    clip_count = count_clips(seconds)
    cpu_seconds = get_cpu_seconds() - start_cpu_seconds
    return Throughput(clip_count / cpu_seconds, clip_count / (time.perf_counter() - start_time))


def measure_baseline(read_frames: ReadFrames, sources: list[Source]) -> float:
    dataset = BaselineDataset(read_frames, sources)
    loader = DataLoader(dataset, 2, sampler=range(10**6), num_workers=1, timeout=60)
    return measure_throughput(map(len, loader), warmup_seconds=1, seconds=5).clips_per_cpu_second


def write_long_recording(directory: str) -> list[Source]:
    """Write one recording, and return its clips as time ranges."""
    path = Path(directory, "long.mp4")
    write_recording(path, RECORDING_MINUTES)
    starts = range(0, CLIP_COUNT * CLIP_SECONDS, CLIP_SECONDS)
    spans = (Span(start, start + CLIP_SECONDS, "seconds") for start in starts)
    return [Source(Recording(str(path)), span) for span in spans]


def write_precut_clips(recording_path: str) -> list[Source]:
    """Write each clip to a separate file at 256p, as data sets are prepared for mmaction2."""
    paths = [f"{recording_path}.{index}.mp4" for index in range(CLIP_COUNT)]
    with av.open(recording_path) as recording:
        frames = recording.decode(video=0)
        for path in paths:
            with av.open(path, "w") as container:
                stream = container.add_stream("libx264", FPS, {"preset": "fast"})
                stream.cctx.width, stream.cctx.height = PRECUT_SIZE
                for _ in range(FRAMES_PER_CLIP):
                    pixels = next(frames).reformat(*PRECUT_SIZE, interpolation="AREA").to_ndarray()
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "yuv420p")))
                container.mux(stream.encode())
    return [Source(Recording(path)) for path in paths]


def store_clips(sources: list[Source], root: str) -> BatchSource:
    """Fill a clip store, and return a source of augmented batches from it."""
    store = ClipStore(root, VideoSignal(ClipFormat()))
    refs = identify_clips(sources)
    for recording, spans in group_by_recording(refs).items():
        list(store.store_clips(recording, {span: refs[Source(recording, span)] for span in spans}))
    column = Column(ClipReader(store, Augmentation()), list(refs.values()))
    plan = BatchPlan(len(refs), 0, BATCH_SIZE, BATCH_SIZE, epochs=2000, seed=0)
    return BatchSource(plan, {"input": column}, {})


def stream_arrays(source: BatchSource, is_remote: bool) -> Iterator[dict[str, np.ndarray]]:
    """The batches of a single worker whose readers may use all the CPUs."""
    return stream_batches(
        source,
        rank=0,
        worker_count=1,
        start=0,
        reader_count=os.cpu_count(),
        is_remote=is_remote,
    )


def stream_batch_sizes(source: BatchSource, is_remote: bool = False) -> Iterator[int]:
    batches = prefetch_batches(stream_arrays(source, is_remote), torch.device("cpu"), {})
    return (len(batch["input"]) for batch in batches)


@contextmanager
def start_cluster() -> Iterator[None]:
    with connect_to_cluster():
        yield
        # Ray ends the process if a closed stream's threads are still running at shutdown.
        time.sleep(3)


def benchmark_reading() -> dict[str, float]:
    """cm2ray's throughput includes the one-time cost of storing, divided over the epochs."""
    results = {}
    with tempfile.TemporaryDirectory() as directory:
        long_sources = write_long_recording(directory)
        cases = {"precut": write_precut_clips(long_sources[0].recording.uri), "long": long_sources}
        for case, sources in cases.items():
            for name, read_frames in BASELINE_READERS.items():
                results[f"{case}_with_{name}"] = measure_baseline(read_frames, sources)
        with start_cluster():
            for case, sources in cases.items():
                start_cpu_seconds = get_cpu_seconds()
                source = store_clips(sources, f"{directory}/{case}")
                storing_seconds = (get_cpu_seconds() - start_cpu_seconds) / CLIP_COUNT
                throughput = measure_throughput(stream_batch_sizes(source), 8, 15)
                seconds_per_clip = 1 / throughput.clips_per_cpu_second + storing_seconds / EPOCHS
                best_baseline = max(results[f"{case}_with_{name}"] for name in BASELINE_READERS)
                results[f"{case}_ours"] = 1 / seconds_per_clip
                results[f"read_{case}"] = results[f"{case}_ours"] / best_baseline
        file_sizes = [metadata.size for _, metadata in storage.list_files(f"{directory}/long")]
    results["clip_kilobytes"] = np.mean(file_sizes) / 1e3
    results["storing_cpu_seconds"] = storing_seconds
    return results


def measure_wait_fraction(batch_sizes: Iterator[int], clips_per_second: float) -> float:
    """The fraction of 20 s spent waiting, for a step that consumes ``clips_per_second``."""
    wait_seconds = 0.0
    start_time = time.perf_counter()
    while (request_time := time.perf_counter()) < start_time + 20:
        batch_size = next(batch_sizes)
        wait_seconds += time.perf_counter() - request_time
        time.sleep(batch_size / clips_per_second)
    return wait_seconds / (request_time - start_time)


def benchmark_s3() -> dict[str, float]:
    """MinIO runs on the same cores. The simulated step consumes half the measured throughput."""
    import boto3

    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from minio_server import Minio, isolate_environment
    from support import find_free_port

    address = f"127.0.0.1:{find_free_port()}"
    isolate_environment(address)
    with (
        tempfile.TemporaryDirectory() as directory,
        Minio(f"{directory}/s3", address),
        start_cluster(),
    ):
        boto3.client("s3").create_bucket(Bucket="bench")
        source = store_clips(write_long_recording(directory), "s3://bench/clips")
        with closing(stream_batch_sizes(source, is_remote=True)) as batch_sizes:
            clips_per_second = measure_throughput(batch_sizes, 8, 10).clips_per_second
            wait_fraction = measure_wait_fraction(batch_sizes, clips_per_second / 2)
        jpeg_source, _ = source.defer_jpeg_decoding()
        with closing(stream_arrays(jpeg_source, is_remote=True)) as batches:
            jpeg_throughput = measure_throughput((len(batch["input"]) for batch in batches), 3, 8)
    return {
        "s3_clips_per_second": clips_per_second,
        "s3_wait": wait_fraction,
        "s3_jpeg": jpeg_throughput.clips_per_cpu_second,
    }
