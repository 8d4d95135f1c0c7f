"""``cm2ray watch``, on recordings, pipes, growing files and servers."""

import io
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mediamtx_server import PASSWORD, Camera, MediaServer
from PIL import Image
from sensor_fixtures import LABELS, render_audio, write_table, write_wave
from support import wait_until, write_action_recording

from cm2ray import Recognizer
from cm2ray.data import demo
from cm2ray.errors import UserError
from cm2ray.evaluation.segments import WindowSettings
from cm2ray.live import line_feed
from cm2ray.live.clock import FeedClock, Origin
from cm2ray.live.feed import Reading
from cm2ray.live.media_feed import LiveMediaFeed
from cm2ray.live.merging import FeedMerger
from cm2ray.live.recording_feed import RecordingFeed
from cm2ray.live.watcher import Watcher
from cm2ray.signals.series import Channel

ACTIONS = ["moving_left", "moving_up", "moving_right", "moving_down"]


def select_events(lines):
    """The ended events. Each must directly follow its beginning."""
    beginnings, ends = lines[::2], lines[1::2]
    assert [line["type"] for line in lines] == ["begin", "end"] * len(ends)
    assert [(e["start"], e["label"]) for e in beginnings] == [
        (e["start"], e["label"]) for e in ends
    ]
    return ends


def run_watch(cli, *arguments):
    status, output, errors = cli("watch", *arguments)
    assert status == 0, errors
    return select_events([json.loads(line) for line in output.splitlines()]), errors


@contextmanager
def start_watch(directory, *arguments):
    """Yields the files of the command's output and messages. It ends with Ctrl-C."""
    paths = directory / "output", directory / "messages"
    command = [sys.executable, "-m", "cm2ray", "watch", *arguments]
    with paths[0].open("w") as output, paths[1].open("w") as messages:
        process = subprocess.Popen(command, stdout=output, stderr=messages)
    try:
        yield paths
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 0
    finally:
        process.kill()


@pytest.fixture(scope="module")
def camera_frames():
    """Each of ``ACTIONS`` for 1.4 s, at 10 frames a second."""
    clips = [demo.render_clip(label, np.random.default_rng(5))["rgb"] for label in ACTIONS]
    return np.concatenate([c[np.linspace(0, len(c) - 1, 14).round().astype(int)] for c in clips])


@pytest.fixture
def wrist_file(tmp_path):
    rng = np.random.default_rng(2)
    samples = np.concatenate([demo.render_wristband(label, 1.2, rng) for label in LABELS * 3])
    samples[:, 0] = np.linspace(0, 10_800, len(samples), endpoint=False)
    return write_table(tmp_path / "wrist.csv", samples)


def open_pipe(path, content):
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=[content], daemon=True).start()
    return path


def test_recordings_give_the_events_of_predict_even_if_one_opens_late(
    cm2net_export, cli, tmp_path, monkeypatch
):
    files = write_action_recording(tmp_path, ACTIONS, 1.4)
    read_video = RecordingFeed._read_video

    def read_depth_late(feed):
        if feed._recording.sensor == "depth":
            time.sleep(1)
        yield from read_video(feed)

    monkeypatch.setattr(RecordingFeed, "_read_video", read_depth_late)
    sources = (f"{name}={path}" for name, path in files.items())
    events, messages = run_watch(cli, cm2net_export, *sources, "--timeout", 0.5)
    assert "no data" not in messages
    expected = Recognizer.load(cm2net_export).events(**files)
    assert [event["label"] for event in events] == [event.label for event in expected] != []
    assert [e["start"] for e in events] == pytest.approx([e.start for e in expected], abs=0.25)


def test_recording_is_rejected_beside_a_live_feed(cm2net_export, cli):
    status, _, errors = cli("watch", cm2net_export, "rgb=rtsp://127.0.0.1/a", "depth=a.mkv")
    assert status == 2 and "depth is a recording" in errors


def test_microphone_recording_gives_its_tones(sensor_export, cli, tmp_path):
    rng = np.random.default_rng(0)
    tones = [render_audio(label, 44_100, rng) for label in LABELS for _ in range(3)]
    path = write_wave(tmp_path / "a.wav", np.concatenate(tones), 44_100)
    events, _ = run_watch(cli, sensor_export, f"mic={path}", "--threshold", 0.3)
    assert [event["label"] for event in events] == LABELS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_pipe_gives_the_events_of_the_file_despite_bad_lines(
    sensor_export, wrist_file, cli, tmp_path, encoding
):
    lines = wrist_file.read_text().replace(",", ";").replace(".", ",").splitlines()
    lines[200:200] = ["0;1;2;garbled", "9e9;0;0;1"]
    pipe = open_pipe(tmp_path / "pipe", "\r\n".join(["Wristband", *lines]).encode(encoding))
    events, messages = run_watch(cli, sensor_export, f"wrist={pipe}")
    expected = Recognizer.load(sensor_export).events(wrist=wrist_file)
    # The file's last event is in a window that ends with the file, which a stream does not have.
    assert [event["label"] for event in events] == [event.label for event in expected][:-1] != []
    assert "wrist: its lines that cannot be parsed are skipped." in messages


def test_growing_file_is_followed_across_its_replacement(sensor_export, wrist_file, tmp_path):
    content = wrist_file.read_text()
    wrist_file.write_text(content[:3001])
    with start_watch(tmp_path, sensor_export, f"wrist={wrist_file}", "--timeout", "0.5") as paths:
        output, messages = paths
        wait_until(lambda: "wrist: no data for 0.5 s" in messages.read_text())
        with wrist_file.open("a") as file:
            file.write(content[3001:])
        wait_until(lambda: messages.read_text().count("no data") == 2)
        first_count = len(output.read_text().splitlines())
        (tmp_path / "next.csv").write_text(content)
        (tmp_path / "next.csv").replace(wrist_file)
        wait_until(lambda: messages.read_text().count("no data") == 3)
    lines = [json.loads(line) for line in output.read_text().splitlines()]
    assert {event["label"] for event in select_events(lines[first_count:])} == set(LABELS)
    assert "cannot be parsed" not in messages.read_text()


def test_rtsp_events_resume_after_the_server_restarts(cm2net_export, camera_frames, tmp_path):
    with (
        MediaServer(tmp_path) as server,
        Camera(server.get_url("cabin"), camera_frames, 10),
        start_watch(
            tmp_path, cm2net_export, f"rgb={server.get_url('cabin')}", "--timeout", "1"
        ) as (
            output,
            messages,
        ),
    ):
        wait_until(lambda: '"end"' in output.read_text())
        server.stop()
        wait_until(lambda: "rgb: no data for 1 s" in messages.read_text().partition("Reconn")[2])
        earlier_count = len(output.read_text().splitlines())
        server.start()
        wait_until(lambda: len(output.read_text().splitlines()) >= earlier_count + 4)
    events = select_events([json.loads(line) for line in output.read_text().splitlines()])
    assert [event["start"] for event in events] == sorted(event["start"] for event in events)
    assert "rgb: data arrives again" in messages.read_text()
    assert PASSWORD not in messages.read_text() + output.read_text()


def test_no_message_shows_a_password(cm2net_export, cli, tmp_path):
    with MediaServer(tmp_path) as server:
        url = server.get_url("cabin", "hunter2")
        cases = {
            "401": (cm2net_export, f"rgb={url}"),
            "Feed 1": (cm2net_export, f"{url}?key=hunter2"),
            "give an rtsp://": (cm2net_export, f"rgb={url.replace('rtsp', 'rstp')}"),
            "no sensor 'rbg'": (cm2net_export, f"rbg={url}"),
            "first argument": (url, f"rgb={url}"),
        }
        for expected, arguments in cases.items():
            status, _, errors = cli("watch", *arguments)
            assert status == 2 and expected in errors and "hunter2" not in errors, errors


@pytest.fixture
def mjpeg_url(camera_frames):
    """An HTTP camera of 10 frames a second, whose frames have no timestamps."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with suppress(OSError):
                for frame in [*camera_frames] * 10:
                    jpeg = io.BytesIO()
                    Image.fromarray(frame).save(jpeg, "JPEG", quality=95)
                    header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}"
                    self.wfile.write(header.encode() + b"\r\n\r\n" + jpeg.getvalue() + b"\r\n")
                    time.sleep(0.1)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/video"
        server.shutdown()


@pytest.mark.filterwarnings("error:The demuxer did not use")
def test_slow_model_skips_windows_of_an_http_camera_and_does_not_fall_behind(
    cm2net_export, mjpeg_url, monkeypatch
):
    model = Recognizer.load(cm2net_export).model
    messages, lags, is_stopped = [], [], threading.Event()
    settings = WindowSettings(step=0.1)
    watcher = Watcher(model, {"rgb": mjpeg_url}, settings, 5, messages.append)

    def predict_slowly(session, end):
        lags.append(watcher._origin.measure_elapsed(time.monotonic()) - end)
        time.sleep(0.5)
        if len(lags) == 8:
            is_stopped.set()

    monkeypatch.setattr(watcher._stream, "_predict_window", predict_slowly)
    watcher.watch_feeds(print, is_stopped)
    # Without skipping, the last lag would be 2.8 s.
    assert lags[-1] < 2
    assert messages == ["Windows are skipped, because the model is slower than the feed."]


@given(st.lists(st.floats(-100, 100), min_size=1, max_size=30), st.booleans())
def test_clock_only_advances_whatever_the_timestamps_are(timestamps, follows_arrival):
    clock = FeedClock(Origin(), follows_arrival)
    readings = (Reading(seconds, index / 10, None) for index, seconds in enumerate(timestamps))
    times = [time for time in map(clock.convert_time, readings) if time is not None]
    assert times[0] == 0 and (np.diff(times) > 0).all()


@pytest.mark.parametrize("drift", [-5e-4, 5e-4])
def test_clock_removes_a_feeds_initial_burst_and_drift(drift):
    clock = FeedClock(Origin(), follows_arrival=True)
    rng = np.random.default_rng(0)
    for index in range(36_000):
        # The first two seconds of frames arrive together, at time 0.
        true_time = index / 10 - 2
        arrival = max(true_time, 0) + (rng.uniform(0, 0.05) if index else 0)
        converted = clock.convert_time(Reading(500 + true_time * (1 + drift), arrival, None))
    assert converted == pytest.approx(true_time, abs=0.02)


@pytest.mark.parametrize("follows_arrival", [False, True])
def test_clock_drops_only_a_timestamp_that_is_seconds_ahead(follows_arrival):
    clock = FeedClock(Origin(), follows_arrival)
    readings = [Reading(index / 10, index / 10, None) for index in range(50)]
    readings[20] = Reading(9, 2, None)
    times = list(map(clock.convert_time, readings))
    assert times.pop(20) is None
    assert times == pytest.approx([index / 10 for index in range(50) if index != 20])


def test_clock_catches_up_after_a_pause_that_the_timestamps_omit():
    clock = FeedClock(Origin(), follows_arrival=True)
    for index in range(100):
        arrival = index / 10 + (5 if index >= 50 else 0)
        converted = clock.convert_time(Reading(index / 10, arrival, None))
    assert converted == pytest.approx(arrival)


def test_outage_needs_no_silence_from_a_feed_that_has_ended():
    merger = FeedMerger({"wrist": 60, "rgb": 0}, is_live=True)
    assert not merger.has_outage
    merger.finish_feed("wrist")
    assert merger.has_outage


def read_line_feed(monkeypatch, chunks):
    monkeypatch.setattr(line_feed, "iterate_line_chunks", lambda path: iter(chunks))
    return list(line_feed.LineFeed("-", [Channel("x")], None, print).iterate_readings())


@pytest.mark.parametrize("bad_index", [10, 100])
def test_corrupt_date_costs_a_line_feed_only_its_line(monkeypatch, bad_index):
    lines = [f"2026-05-31T10:00:{index / 10:06.3f},{index}\n" for index in range(200)]
    lines[bad_index] = "2026-05-3?,1\n"
    readings = read_line_feed(monkeypatch, ["time,x\n", *lines])
    expected = [index / 10 for index in range(200) if index != bad_index]
    assert [reading.seconds for reading in readings] == pytest.approx(expected)


def test_line_feed_names_a_time_format_that_it_cannot_read(monkeypatch):
    lines = [f"{index} s,1\n" for index in range(100)]
    with pytest.raises(UserError, match="the time '0 s'"):
        read_line_feed(monkeypatch, ["time,x\n", *lines])


def test_line_feed_starts_when_its_first_sample_arrives(monkeypatch):
    now = 0

    def generate_lines():
        nonlocal now
        yield "time (s),x\n"
        for index in range(100):
            now = 50 + index
            yield f"{index},1\n"

    monkeypatch.setattr(line_feed, "time", SimpleNamespace(monotonic=lambda: now))
    assert read_line_feed(monkeypatch, generate_lines())[0].arrival == 50


def test_camera_with_several_tracks_is_read_once_and_takes_a_track(monkeypatch):
    content = io.BytesIO()
    with av.open(content, "w", "matroska") as container:
        streams = [container.add_stream("ffv1", 10, width=size, height=size) for size in (16, 32)]
        for stream in streams:
            container.mux(
                stream.encode(av.VideoFrame(stream.cctx.width, stream.cctx.height, "yuv420p"))
            )
    monkeypatch.setattr(
        LiveMediaFeed, "_connect", lambda _: av.open(io.BytesIO(content.getvalue()))
    )
    for suffix, expected_width in (("", 16), ("#1", 32)):
        feed = LiveMediaFeed("rgb", "video", f"rtsp://127.0.0.1/a{suffix}", 1, print)
        with closing(feed.iterate_readings()) as readings:
            assert next(readings).content.width == expected_width
