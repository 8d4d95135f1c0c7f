"""What several benchmarks need: generated recordings, and the CPU time of a process tree."""

import os
from contextlib import suppress
from pathlib import Path

import av
import cv2
import numpy as np
import psutil

FPS = 15
WIDTH, HEIGHT = 960, 540
CLIP_SECONDS = 3
_SEGMENT_SECONDS = 30


def _write_segment(path: Path) -> None:
    """A moving circle over texture and pixel noise, in H.264."""
    rng = np.random.default_rng(0)
    background = cv2.resize(rng.integers(0, 220, (68, 120, 3), dtype=np.uint8), (WIDTH, HEIGHT))
    pixel_noise = rng.integers(0, 12, (7, HEIGHT, WIDTH, 1), dtype=np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FPS, {"preset": "fast"})
        stream.cctx.width, stream.cctx.height = WIDTH, HEIGHT
        for index in range(_SEGMENT_SECONDS * FPS):
            frame = background + pixel_noise[index % len(pixel_noise)]
            center = (480 + int(300 * np.sin(index / 9)), 270)
            cv2.circle(frame, center, 110, (230, 180, 150), -1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def write_recording(path: Path, minutes: int) -> None:
    """Repeat one generated segment for ``minutes``, without encoding it again."""
    segment_path = path.with_name("segment.mp4")
    if not segment_path.exists():
        _write_segment(segment_path)
    with av.open(str(path), "w") as output, av.open(str(segment_path)) as template:
        stream = output.add_stream_from_template(template.streams.video[0])
        for start_seconds in range(0, 60 * minutes, _SEGMENT_SECONDS):
            with av.open(str(segment_path)) as segment:
                for packet in segment.demux(video=0):
                    if not packet.size:
                        continue
                    offset = int(start_seconds / packet.time_base)
                    packet.pts += offset
                    packet.dts += offset
                    packet.stream = stream
                    output.mux(packet)


def get_cpu_seconds() -> float:
    """The CPU time of this process and its running or ended descendants, except the S3 server."""
    total_seconds = 0.0
    current_process = psutil.Process(os.getpid())
    for process in (current_process, *current_process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            if process.name() != "minio":
                total_seconds += sum(process.cpu_times()[:4])
    return total_seconds
