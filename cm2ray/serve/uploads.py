"""From a form to the model's inputs. Everything here blocks, so it runs in a worker thread."""

import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from starlette.datastructures import UploadFile

from cm2ray.errors import UserError, prefix_user_errors
from cm2ray.evaluation.segments import Events, WindowSettings
from cm2ray.inference.inputs import CheckedSample, parse_frame_rate, read_sample
from cm2ray.inference.recognizer import Recognizer
from cm2ray.serve.forms import Form
from cm2ray.serve.inspection import inspect_file, mentions_truncation, require_duration
from cm2ray.serve.settings import ServeSettings
from cm2ray.signals.recordings import Recording

WINDOW_OPTIONS = ("window", "step", "threshold")

# For each second of `max_recording_seconds`. It bounds the work that a short step can cause.
_MAX_WINDOWS_PER_SECOND = 10
# The readers choose a format by suffix. No other part of a client's file name is used.
_SUFFIX = re.compile(r"\.[a-z0-9]{1,8}\Z")


@dataclass(frozen=True)
class UploadReader:
    recognizer: Recognizer
    settings: ServeSettings

    def read_clip(self, form: Form) -> CheckedSample:
        max_seconds = self.settings.max_clip_seconds
        with self._save_files(form, max_seconds) as paths:
            checked = read_sample(self.recognizer.model, form.options | paths)
        _reject_truncation(checked.notes)
        require_duration("the clip", max(checked.durations, default=0), max_seconds)
        return checked

    def find_events(self, form: Form) -> Events:
        windows = WindowSettings(*(_parse_number(form, name) for name in WINDOW_OPTIONS))
        with self._save_files(form, self.settings.max_recording_seconds) as paths:
            self._limit_windows(form, paths, windows)
            arguments: dict[str, Any] = form.options | paths | vars(windows)
            events = self.recognizer.events(**arguments)
        _reject_truncation(events.notes)
        return events

    @contextmanager
    def _save_files(self, form: Form, max_seconds: float) -> Iterator[dict[str, str]]:
        """The path of each inspected file. No ``UserError`` leaves the block with a path in it."""
        with tempfile.TemporaryDirectory(prefix="cm2ray-upload-") as directory:
            paths = {
                name: _save_file(file, Path(directory, str(index)))
                for index, (name, file) in enumerate(form.files.items())
            }
            try:
                for name, path in paths.items():
                    recording = _build_recording(form, name, path)
                    with prefix_user_errors(name):
                        inspect_file(recording, self._get_kind(name), max_seconds)
                yield paths
            except UserError as error:
                message = _remove_paths(str(error), paths.values())
                # A side's network loads on first use, and its errors are not the client's.
                if f"{self.settings.model}/" in message:
                    raise RuntimeError("The model cannot be read") from error
                raise UserError(message) from None

    def _get_kind(self, name: str) -> str:
        model = self.recognizer.model
        if name in model.sides:
            return model.sides[name].extractor.kind
        return model.signals[name].kind

    def _limit_windows(self, form: Form, paths: dict[str, str], windows: WindowSettings) -> None:
        """The durations are measured again, since ``NAME_fps`` sets that of a raw video stream."""
        model = self.recognizer.model
        max_seconds = self.settings.max_recording_seconds
        max_window_count = _MAX_WINDOWS_PER_SECOND * max_seconds
        _, step = model.metadata.get_window_lengths(windows)
        for name in filter(paths.__contains__, model.signals):
            recording = _build_recording(form, name, paths[name])
            with prefix_user_errors(name):
                seconds = model.signals[name].read_duration(recording) or 0
            require_duration(name, seconds, max_seconds)
            if seconds / step > max_window_count:
                raise UserError(
                    f"{name}: a step of {step:g} s makes more than the limit of "
                    f"{max_window_count:.0f} windows. Give a longer step"
                )


def _save_file(file: UploadFile, path: Path) -> str:
    if suffix := _SUFFIX.search((file.filename or "").lower()):
        path = path.with_suffix(suffix[0])
    with path.open("wb") as target:
        shutil.copyfileobj(file.file, target)
    return str(path)


def _build_recording(form: Form, name: str, path: str) -> Recording:
    return Recording(path, parse_frame_rate(name, form.options), sensor=name)


def _parse_number(form: Form, name: str) -> float | None:
    if name not in form.options:
        return None
    try:
        return float(form.options[name])
    except ValueError:
        raise UserError(f"{name} must be a number, not {form.options[name]!r}") from None


def _remove_paths(message: str, paths: Iterable[str]) -> str:
    for path in paths:
        message = message.replace(f"{path}: ", "").replace(path, "the file")
    return message


def _reject_truncation(notes: Iterable[str]) -> None:
    """``predict`` only warns, but a client can repeat an upload and may not read the notes."""
    if note := next(filter(mentions_truncation, notes), None):
        raise UserError(f"{note} Upload the complete file")
