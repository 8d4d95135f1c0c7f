"""Helpers that several test files use."""

import io
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
CM2NET_MODEL, CM3T_MODEL = (ROOT / f"tests/released/1/{name}" for name in ("cm2net", "cm3t"))
NUM_BITS = 12
CLASSES = ["moving_left", "moving_right", "007"]
# Overrides that make the demo recipe learn the few clips of `demo_manifest` quickly.
SMALL_RUN = ("epochs=20", "text.prefix=")


# Below the ports that the kernel hands out by itself, so that no other socket takes one between
# the probe and its server's start. No port is returned twice.
_PORTS = iter(range(20_000 + os.getpid() % 100 * 100, 32_000))


def find_free_port():
    for port in _PORTS:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no port is free")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if result := condition():
                return result
        except OSError:
            pass
        time.sleep(0.1)
    raise TimeoutError


def require_program(path, program):
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return path


def run_job(name, *arguments, prefix=()):
    command = [*prefix, sys.executable, ROOT / f"jobs/{name}.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@contextmanager
def use_in_process_runtime():
    """Make the pipeline execute its steps in this process, without Ray or DeepSpeed."""

    def create_runtime(settings, console, shared_files, state_directory):
        from cm2ray.runtime.in_process import InProcessRuntime

        return InProcessRuntime(settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cm2ray.pipeline.runtimes.create_runtime", create_runtime)
        yield


def run_cli(*arguments):
    """Run ``cm2ray ARGUMENTS`` in this process, without Ray. The result is like ``run_job``'s."""
    from cm2ray.cli import main

    command = [str(argument) for argument in arguments]
    with (
        use_in_process_runtime(),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit) as exit_info,
    ):
        main(command)
    returncode = exit_info.value.code or 0
    return subprocess.CompletedProcess(command, returncode, stdout.getvalue(), stderr.getvalue())


def get_executed_steps(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return re.findall(r"^  run +(.+)$", result.stdout, re.MULTILINE)


def draw_numbered_frame(number, width=96, height=64):
    """A gray image with ``number`` in binary, as 4 x 3 black and white tiles."""
    bits = (number >> np.arange(NUM_BITS) & 1).reshape(3, 4)
    rows, columns = np.arange(height) * 3 // height, np.arange(width) * 4 // width
    return (255 * bits[rows][:, columns]).astype(np.uint8)


def read_frame_number(image):
    gray = image.mean(-1) if image.ndim == 3 else image
    rows = ((np.arange(3) + 0.5) * gray.shape[0] / 3).astype(int)
    columns = ((np.arange(4) + 0.5) * gray.shape[1] / 4).astype(int)
    bits = gray[rows][:, columns] > np.iinfo(image.dtype).max / 2
    return int((bits.ravel() << np.arange(NUM_BITS)).sum())


def write_numbered_video(
    path,
    count,
    fps=10,
    codec="libx264",
    pixel_format="yuv420p",
    options=None,
    size=(96, 64),
    milliseconds=None,
    rotation=0,
    second_stream=False,
    first_number=0,
    first_tick=0,
    mirror=False,
):
    """A video whose frames show their numbers. ``milliseconds`` gives each frame's timestamp."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        streams = [container.add_stream(codec, fps, options) for _ in range(1 + second_stream)]
        for stream in streams:
            stream.cctx.width, stream.cctx.height = size[::-1] if rotation % 180 else size
            stream.cctx.pix_fmt = pixel_format
            if milliseconds:
                stream.codec_context.time_base = Fraction(1, 1000)
            if rotation or mirror:
                stream.set_display_rotation(rotation, hflip=mirror)
        for number in range(count):
            for index, stream in enumerate(streams):
                image = draw_numbered_frame(first_number + number + 1000 * index, *size)
                image = np.rot90(image[:, ::-1] if mirror else image, -rotation // 90)
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "gray")
                frame.pts = first_tick + number
                if milliseconds:
                    frame.pts, frame.time_base = milliseconds[number], Fraction(1, 1000)
                container.mux(stream.encode(frame))
        for stream in streams:
            container.mux(stream.encode())
    return str(path)


def randomize(module, seed=0):
    """Give every weight a value, so that layers which start at zero take part."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.1 * torch.randn(parameter.shape, generator=generator))
    return module


def upload(directory, target):
    from cm2ray import storage

    for name, _ in storage.list_files(str(directory)):
        storage.copy(str(directory / name), f"{target}/{name}")


def write_action_recording(directory, labels, seconds):
    """The demo's actions one after another, at 10 frames a second and without loss."""
    from cm2ray.data import demo

    rng, files = np.random.default_rng(5), {}
    clips = [demo.render_clip(label, rng) for label in labels]
    for name, pixel_format in (("rgb", "bgr0"), ("depth", "gray16le")):
        positions = np.linspace(0, 1, round(10 * seconds))
        parts = [c[name][np.round(positions * (len(c[name]) - 1)).astype(int)] for c in clips]
        files[name] = directory / f"{name}.mkv"
        demo.write_video(str(files[name]), np.concatenate(parts), 10, "ffv1", pixel_format)
    return files
