"""Generated uncut recordings for the tutorial: a disc that rests between its gestures.

A camera films the disc, and a wristband moves with it. Each gesture ends where it began, so the
disc's position does not reveal the class.

Axes: T frames or samples, C the disc's x, y and radius as fractions of the frame size.
"""

import io
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from cm2ray import storage
from cm2ray.data.demo import write_video
from cm2ray.data.timing import Annotation
from cm2ray.errors import UserError


class _RecordingPlan(NamedTuple):
    name: str
    labels: Sequence[str]
    has_annotations: bool
    has_wristband: bool


_FIRST_CLASSES = ["nod", "shake", "push"]
_NEW_CLASS = "circle"
_PLANS = (
    _RecordingPlan("monday", _FIRST_CLASSES * 6, has_annotations=True, has_wristband=False),
    _RecordingPlan("tuesday", _FIRST_CLASSES * 3, has_annotations=True, has_wristband=True),
    _RecordingPlan("wednesday", _FIRST_CLASSES * 6, has_annotations=False, has_wristband=True),
    _RecordingPlan("thursday", [_NEW_CLASS] * 6, has_annotations=True, has_wristband=True),
    _RecordingPlan(
        "friday", [*_FIRST_CLASSES, _NEW_CLASS], has_annotations=True, has_wristband=True
    ),
)

_FRAME_SIZE = 64
_FRAME_RATE = 12
_SAMPLE_RATE = 50
_GESTURE_SECONDS = (1.3, 1.7)
_REST_SECONDS = (1.2, 2.0)
_RESTING_STATE = np.array([0.5, 0.5, 0.15])
# The largest change of x, y and radius in a gesture.
_AMPLITUDES = np.array([0.25, 0.25, 0.1])
_GRAVITY = np.array([0, -1, 0])
_WRISTBAND_HEADER = "time (s),acc_x (g),acc_y (g),acc_z (g)"


def generate_recordings(directory: str) -> list[str]:
    """Write the files that ``directory`` lacks. Returns the names of all generated files."""
    names = []
    missing_files = {}
    for seed, plan in enumerate(_PLANS):
        for name, content in _render_files(plan, np.random.default_rng(seed)):
            uri = f"{directory}/{name}"
            names.append(name)
            if not storage.exists(uri):
                missing_files[uri] = content
            elif storage.read_bytes(uri) != content:
                raise UserError(f"{uri} exists with other content. Name another directory")
    for uri, content in missing_files.items():
        storage.write_bytes(uri, content)
    return names


def _render_files(plan: _RecordingPlan, rng: np.random.Generator) -> Iterator[tuple[str, bytes]]:
    events = _schedule_events(plan.labels, rng)
    seconds = np.ceil(events[-1].end + max(_REST_SECONDS))
    yield f"{plan.name}.mp4", _render_video(events, seconds, rng)
    if plan.has_wristband:
        yield f"{plan.name}_wrist.csv", _render_wristband(events, seconds, rng)
    if plan.has_annotations:
        rows = "".join(f"{event.start},{event.end},{event.label}\n" for event in events)
        yield f"{plan.name}_labels.csv", f"start,end,label\n{rows}".encode()


def _schedule_events(labels: Sequence[str], rng: np.random.Generator) -> list[Annotation]:
    events = []
    end = 0.0
    for label in rng.permutation(labels).tolist():
        start = round(end + rng.uniform(*_REST_SECONDS), 1)
        end = round(start + rng.uniform(*_GESTURE_SECONDS), 1)
        events.append(Annotation(start, end, label))
    return events


def _compute_displacements(events: Sequence[Annotation], times_T: np.ndarray) -> np.ndarray:
    """The disc's distance from its resting state, as ``(T, C)`` in units of ``_AMPLITUDES``."""
    displacements_TC = np.zeros((len(times_T), 3))
    for event in events:
        progress_T = np.clip((times_T - event.start) / (event.end - event.start), 0, 1)
        wave_T = np.sin(4 * np.pi * progress_T)
        zeros_T = np.zeros_like(wave_T)
        axes = {
            "shake": (wave_T, zeros_T, zeros_T),
            "nod": (zeros_T, wave_T, zeros_T),
            "push": (zeros_T, zeros_T, wave_T),
            "circle": (wave_T / 2, (np.cos(4 * np.pi * progress_T) - 1) / 2, zeros_T),
        }
        displacements_TC += np.column_stack(axes[event.label])
    return displacements_TC


def _render_video(events: Sequence[Annotation], seconds: float, rng: np.random.Generator) -> bytes:
    times_T = np.arange(seconds * _FRAME_RATE) / _FRAME_RATE
    states_TC = _RESTING_STATE + _AMPLITUDES * _compute_displacements(events, times_T)
    disc_x, disc_y, radius = states_TC.T[..., None, None]
    y, x = (np.mgrid[:_FRAME_SIZE, :_FRAME_SIZE] + 0.5) / _FRAME_SIZE
    distance = np.hypot(x - disc_x, y - disc_y)
    coverage = np.clip((radius - distance) * _FRAME_SIZE + 0.5, 0, 1)[..., None]
    background = cv2.resize(rng.uniform(60, 90, (4, 4, 3)), (_FRAME_SIZE, _FRAME_SIZE))
    disc_color = rng.uniform(200, 240, 3)
    # A real camera has noise. Without it, the resting disc would count as a frozen feed.
    flicker = rng.normal(0, 2, (len(times_T), 1, 1, 1))
    frames = coverage * disc_color + (1 - coverage) * background + flicker
    with tempfile.TemporaryDirectory(prefix="cm2ray-") as directory:
        path = f"{directory}/video.mp4"
        write_video(path, frames.clip(0, 255).astype(np.uint8), _FRAME_RATE, "libx264", "yuv420p")
        return storage.read_bytes(path)


def _render_wristband(
    events: Sequence[Annotation], seconds: float, rng: np.random.Generator
) -> bytes:
    """In an oscillation, the acceleration is opposite to the displacement."""
    times_T = np.arange(seconds * _SAMPLE_RATE) / _SAMPLE_RATE
    movement_TC = -0.5 * _compute_displacements(events, times_T)
    accelerations_TC = _GRAVITY + movement_TC + rng.normal(0, 0.03, movement_TC.shape)
    text = io.StringIO()
    rows = np.column_stack([times_T, accelerations_TC])
    np.savetxt(text, rows, "%.3f", ",", header=_WRISTBAND_HEADER, comments="")
    return text.getvalue().encode()
