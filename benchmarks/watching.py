"""``cm2ray watch`` on exported models: its speed, its delay, an outage, and an hour of feed.

It needs the runs of the benchmark ``laptop``, and MediaMTX.
"""

import csv
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from datetime import datetime
from pathlib import Path

import av
import numpy as np
import psutil
from baseline import ROOT, get_data_directory, run_command, run_python
from commands import get_export

from cm2ray.signals.containers import demux_packets
from cm2ray.signals.durations import read_duration
from cm2ray.signals.recordings import Recording

sys.path.append(str(ROOT / "tests"))
from mediamtx_server import Camera, MediaServer

JOIN_SCRIPT = Path(__file__).with_name("join_clips.py")
OUTAGE_SECONDS = 10
END_TOLERANCE_SECONDS = 2.5
HOUR_SPEED = 20


def join_clips(directory: str) -> dict[str, Path]:
    """The 20 test clips of UTD-MHAD, with rest between them."""
    manifest = get_data_directory() / "utd_mhad/manifest.csv"
    header, *rows = manifest.read_text().splitlines()
    test_rows = [row for row in rows if ",test," in row]
    for sensor in ("rgb", "depth"):
        Path(directory, sensor).symlink_to(manifest.with_name(sensor))
    Path(directory, "test.csv").write_text("\n".join([header, *test_rows]))
    run_python(JOIN_SCRIPT, Path(directory, "test.csv"), Path(directory, "joined"))
    return {name: next(Path(directory, "joined", name).iterdir()) for name in ("rgb", "depth")}


def benchmark_watch_speed() -> dict[str, float]:
    """Seconds of feed for each second of the command, on recordings that it replays."""
    results = {}
    with tempfile.TemporaryDirectory() as directory:
        files = join_clips(directory)
        seconds = read_duration(Recording(str(files["rgb"])), "video")
        assert seconds
        feeds = [f"{name}={path}" for name, path in files.items()]
        for key, name, arguments in (
            ("compact_rgb", "laptop", feeds[:1]),
            ("compact_both", "laptop", feeds),
            ("clip_both", "laptop_baseline", feeds),
        ):
            result = run_command("watch", get_export(name), *arguments)
            results[f"watch_{key}_times_real_time"] = seconds / result.seconds
    return results


class WatchProcess:
    """``lines`` pairs each line with the time at which it was read."""

    def __init__(self, url: str) -> None:
        command = [sys.executable, "-m", "cm2ray", "watch", get_export("laptop"), f"rgb={url}"]
        self.process = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
        self.lines: list[tuple[float, dict]] = []
        threading.Thread(target=self._read_lines, daemon=True).start()

    def _read_lines(self) -> None:
        for line in self.process.stdout:
            self.lines.append((time.time(), json.loads(line)))

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()


def read_frames(path: Path) -> tuple[list[np.ndarray], int]:
    with av.open(str(path)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return frames, round(float(container.streams.video[0].average_rate))


def benchmark_watch_outage() -> dict[str, float]:
    """One pass of the recording over RTSP in real time. The server stops for 10 s in the middle.

    It counts the annotated events that ``watch`` also finds in the file, without an outage.
    """
    with tempfile.TemporaryDirectory() as directory, MediaServer(Path(directory)) as server:
        path = join_clips(directory)["rgb"]
        frames, frame_rate = read_frames(path)
        replay = run_command("watch", get_export("laptop"), f"rgb={path}")
        replayed = [json.loads(line) for _, line in replay.lines if '"end"' in line]
        _, *rows = next(Path(directory, "joined/annotations").iterdir()).read_text().splitlines()
        annotations = [(float(start), float(end), label) for start, end, label in csv.reader(rows)]
        watch = WatchProcess(server.get_url("rgb"))
        time.sleep(3)
        with Camera(server.get_url("rgb"), frames, frame_rate) as camera:
            time.sleep(len(frames) / frame_rate / 2)
            server.stop()
            outage_start = time.time() - camera.start_time
            time.sleep(OUTAGE_SECONDS)
            server.start()
            time.sleep(len(frames) / frame_rate / 2)
        lines = list(watch.lines)
        watch.stop()
    read_times = {
        datetime.fromisoformat(line["time"]).timestamp() - camera.start_time: (line, read_time)
        for read_time, line in lines
        if line["type"] == "end"
    }
    delays = []
    missed_starts = []
    for start, end, label in annotations:
        is_in_outage = end > outage_start and start < outage_start + OUTAGE_SECONDS
        is_recognized = any(matches_event(line, line["end"], label, end) for line in replayed)
        if is_in_outage or not is_recognized:
            continue
        matches = [
            read_time - camera.start_time - end
            for seconds, (line, read_time) in read_times.items()
            if matches_event(line, seconds, label, end)
        ]
        delays += matches[:1]
        if not matches:
            missed_starts.append(start - outage_start)
    print(f"Missed events, in seconds from the outage's start: {missed_starts}")
    return {
        "watch_events_outside_outage": len(delays) + len(missed_starts),
        "watch_missed_outside_outage": len(missed_starts),
        "watch_median_delay_seconds": statistics.median(delays),
        "watch_max_delay_seconds": max(delays),
    }


def matches_event(line: dict, line_end: float, label: str, end: float) -> bool:
    return line["label"] == label and abs(line_end - end) < END_TOLERANCE_SECONDS


def publish_quickly(url: str, path: Path, feed_seconds: float) -> None:
    """Loop a recording's packets at ``HOUR_SPEED`` times real time."""
    with av.open(url, "w", "rtsp", container_options={"rtsp_transport": "tcp"}) as output:
        with av.open(str(path)) as template:
            stream = output.add_stream_from_template(template.streams.video[0])
            loop_seconds = template.duration / av.time_base
        start_time = time.monotonic()
        for loop_start in np.arange(0, feed_seconds, loop_seconds):
            with av.open(str(path)) as source:
                for packet in demux_packets(source):
                    offset = int(loop_start / packet.time_base)
                    packet.pts += offset
                    packet.dts += offset
                    due_time = start_time + float(packet.dts * packet.time_base) / HOUR_SPEED
                    time.sleep(max(due_time - time.monotonic(), 0))
                    packet.stream = stream
                    output.mux(packet)


def benchmark_watch_hour() -> dict[str, float]:
    """Resident memory after 10 and after 60 minutes of feed, which RTSP delivers in 3 minutes."""
    with tempfile.TemporaryDirectory() as directory, MediaServer(Path(directory)) as server:
        frames, frame_rate = read_frames(join_clips(directory)["rgb"])
        path = Path(directory, "loop.mp4")
        write_keyframed_video(path, frames, frame_rate)
        url = server.get_url("rgb")
        watch = WatchProcess(url)
        publisher = threading.Thread(target=publish_quickly, args=(url, path, 3660))
        publisher.start()
        time.sleep(600 / HOUR_SPEED)
        early_bytes = watch.process.memory_info().rss
        time.sleep(3000 / HOUR_SPEED)
        late_bytes = watch.process.memory_info().rss
        watch.stop()
        publisher.join()
    return {
        "watch_hour_memory_ratio": late_bytes / early_bytes,
        "watch_hour_memory_mb": late_bytes / 1e6,
        "watch_hour_last_event_seconds": watch.lines[-1][1]["start"],
    }


def write_keyframed_video(path: Path, frames: list[np.ndarray], frame_rate: int) -> None:
    with av.open(str(path), "w") as container:
        options = {"preset": "veryfast", "tune": "zerolatency", "g": str(frame_rate)}
        stream = container.add_stream("libx264", frame_rate, options)
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
