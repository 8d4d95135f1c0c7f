"""An RTSP server on loopback, and a camera that publishes to it."""

import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress
from itertools import count

import av
from support import ROOT, find_free_port, require_program, wait_until

PASSWORD = "s3cret-Passw0rd"

_CONFIG = """
logLevel: error
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
rtmp: false
hls: false
webrtc: false
srt: false
authInternalUsers:
- user: viewer
  pass: {password}
  permissions: [{{action: publish}}, {{action: read}}]
paths:
  all_others:
"""


class MediaServer:
    def __init__(self, directory):
        self.port = find_free_port()
        self._config_path = directory / "mediamtx.yml"
        self._config_path.write_text(_CONFIG.format(port=self.port, password=PASSWORD))
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception_info):
        self.stop()

    def get_url(self, name, password=PASSWORD):
        return f"rtsp://viewer:{password}@127.0.0.1:{self.port}/{name}"

    def start(self):
        program = shutil.which("mediamtx") or shutil.which(
            "mediamtx", path=ROOT / ".tools/servers/bin"
        )
        command = [require_program(program, "mediamtx"), self._config_path]
        self._process = subprocess.Popen(command, cwd=self._config_path.parent)
        wait_until(lambda: socket.create_connection(("127.0.0.1", self.port)).close() or True)

    def stop(self):
        self._process.terminate()
        self._process.wait()


class Camera(threading.Thread):
    """Loops the RGB ``frames`` in real time. Like a camera, it goes on while the server is down."""

    def __init__(self, url, frames, frame_rate):
        super().__init__(daemon=True)
        self.start_time = None
        self._url = url
        self._frames = frames
        self._frame_rate = frame_rate
        self._is_stopped = threading.Event()

    def __enter__(self):
        self.start_time = time.time()
        self.start()
        return self

    def __exit__(self, *exception_info):
        self._is_stopped.set()
        self.join()

    def run(self):
        while not self._is_stopped.wait(0.1):
            with suppress(av.FFmpegError):
                self._publish_frames()

    def _publish_frames(self):
        options = {"rtsp_transport": "tcp"}
        with av.open(self._url, "w", "rtsp", container_options=options) as container:
            options = {"preset": "ultrafast", "tune": "zerolatency", "crf": "16", "g": "10"}
            stream = container.add_stream("libx264", self._frame_rate, options)
            stream.cctx.height, stream.cctx.width = self._frames[0].shape[:2]
            first_index = int((time.time() - self.start_time) * self._frame_rate)
            for index in count(first_index):
                if self._is_stopped.wait(self.start_time + index / self._frame_rate - time.time()):
                    return
                frame = av.VideoFrame.from_ndarray(self._frames[index % len(self._frames)], "rgb24")
                frame.pts = index - first_index
                container.mux(stream.encode(frame))
