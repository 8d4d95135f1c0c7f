"""The arguments of a prediction: for each modality a file, a directory of frames or an array."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np

from cm2ray import storage
from cm2ray.data.side_alignment import SideRequest
from cm2ray.data.side_arrays import SideArray
from cm2ray.errors import UserError, prefix_user_errors
from cm2ray.inference.progress import format_warning
from cm2ray.model.model import Model, Sample, require_known_names
from cm2ray.model.side_features import ABSENT, FeaturesOrError, require_features
from cm2ray.signals.liveness import NoSignalError
from cm2ray.signals.recordings import Recording, Source
from cm2ray.signals.settings import Views
from cm2ray.signals.signal import AnyStoredClip, Signal
from cm2ray.signals.spans import WITH_VIDEO, Span, UnreadableClipError
from cm2ray.signals.stored_clip import StoredClip

File = str | os.PathLike[str]
Input = File | np.ndarray | AnyStoredClip
Inputs = Mapping[str, Any]

_RATE_SUFFIXES = ("fps", "sample_rate")


class CheckedSample(NamedTuple):
    """``sample`` lacks the modalities that have no signal. ``notes`` has those, and warnings."""

    sample: Sample
    notes: list[str]
    durations: list[float]


def prefix_errors(modality: str, value: object) -> AbstractContextManager[None]:
    """Name the modality, and its file, in the message of a ``UserError``."""
    is_path = isinstance(value, str | os.PathLike)
    return prefix_user_errors(f"{modality}: {value}" if is_path else modality)


def list_rate_names(modalities: Iterable[str]) -> list[str]:
    """The options that give a modality's frame rate or sample rate. They mean the same."""
    return [f"{name}_{suffix}" for name in modalities for suffix in _RATE_SUFFIXES]


def list_option_names(model: Model) -> list[str]:
    """The names that may accompany the modalities in a call."""
    text_sides = (name for name, side in model.sides.items() if side.extractor.kind == "text")
    return [*list_rate_names(model.modalities), *(f"{name}_speaker" for name in text_sides)]


def parse_frame_rate(modality: str, inputs: Inputs) -> float | None:
    """The value of ``MODALITY_fps`` or ``MODALITY_sample_rate`` in ``inputs``, if one is set."""
    names = [name for name in list_rate_names([modality]) if inputs.get(name) is not None]
    if not names:
        return None
    if len(names) > 1:
        raise UserError(f"{' and '.join(names)} mean the same; give one of them")
    value = inputs[names[0]]
    try:
        frame_rate = float(str(value))
    except ValueError:
        frame_rate = math.nan
    if not 0 < frame_rate < math.inf:
        raise UserError(f"{names[0]} must be a number above 0, not {value!r}")
    return frame_rate


def parse_speaker(model: Model, side: str, inputs: Inputs) -> str:
    speaker = inputs.get(f"{side}_speaker")
    if speaker is not None:
        return str(speaker)
    if model.sides[side].by_speaker:
        raise UserError(
            f"{side}: the model learned from one speaker's transcript. Add {side}_speaker= "
            "with the name that marks it in the file, or any name if none is marked"
        )
    return ""


def resolve_modalities(model: Model, inputs: Inputs) -> dict[str, Any]:
    """Each modality's value, in learning order. ``None`` in ``inputs`` leaves a modality out.

    A side that training took from the video comes from the video here too, unless it is named.
    """
    require_known_names(inputs, model.modalities, list_option_names(model))
    values = {}
    for sensor in model.signals:
        sensor_value = inputs.get(sensor)
        if sensor_value is not None:
            values[sensor] = sensor_value
        for side in model.get_side_names(sensor):
            side_value = inputs.get(side, sensor_value if model.sides[side].from_video else None)
            if side_value is None:
                continue
            if sensor_value is None:
                raise UserError(f"This model needs its video: give {sensor} too")
            values[side] = side_value
    return values


def read_sample(model: Model, inputs: Inputs) -> CheckedSample:
    """Read each modality of one clip as the networks take it."""
    values = resolve_modalities(model, inputs)
    if not values:
        raise UserError(f"Give a clip for at least one of: {', '.join(model.modalities)}")
    for name, value in values.items():
        if not isinstance(value, str | os.PathLike | np.ndarray | AnyStoredClip):
            raise UserError(f"{name}: give a path or a NumPy array, not {type(value).__name__}")
    result = CheckedSample({}, [], [])
    for sensor, signal in model.signals.items():
        if sensor not in values:
            continue
        frame_rate = parse_frame_rate(sensor, inputs)
        with prefix_errors(sensor, values[sensor]), _note_missing_signal(result, sensor):
            clip = read_entire_clip(signal, sensor, values[sensor], frame_rate)
            if clip.seconds:
                result.durations.append(clip.seconds)
            if clip.warning:
                result.notes.append(format_warning(sensor, clip.warning))
            model.validate_clip(sensor, clip)
            if anomaly := signal.describe_anomaly(clip):
                result.notes.append(format_warning(sensor, anomaly))
            result.sample[sensor] = model.preprocess_clip(sensor, clip)
        if sensor in result.sample:
            _add_sides(result, model, sensor, clip, {**inputs, **values})
    return result


def read_entire_clip(
    signal: Signal, modality: str, value: Input, frame_rate: float | None = None
) -> Any:
    """A stored clip. ``frame_rate`` gives timestamps to an array or a recording without them."""
    if isinstance(value, AnyStoredClip):
        return value
    if isinstance(value, np.ndarray):
        return signal.convert_array(value, frame_rate)
    recording = Recording.from_location(storage.resolve_uri(value), frame_rate, modality)
    [(_, clips)] = signal.read_clips(recording, {Span()}, Views())
    if isinstance(clips, UnreadableClipError):
        raise clips
    return clips[0]


@contextmanager
def _note_missing_signal(result: CheckedSample, modality: str) -> Iterator[None]:
    try:
        yield
    except NoSignalError as error:
        result.notes.append(error.format_note(modality))


def _add_sides(
    result: CheckedSample, model: Model, sensor: str, clip: StoredClip, inputs: Inputs
) -> None:
    for side in model.get_side_names(sensor):
        if inputs.get(side) is None:
            continue
        speaker = parse_speaker(model, side, inputs)
        sample_rate = parse_frame_rate(side, inputs)
        with prefix_errors(side, inputs[side]), _note_missing_signal(result, side):
            if sample_rate and clip.start is None:
                raise UserError(f"{side}_fps needs the video's frame rate: add {sensor}_fps=")
            side_input = _SideInput(side, inputs[side], sample_rate, speaker)
            extracted = _extract_side(model, side_input, sensor, inputs[sensor], clip)
            features = require_features(extracted, model.sides[side])
            if features.size:
                result.sample[side] = features


class _SideInput(NamedTuple):
    name: str
    value: Input
    sample_rate: float | None
    speaker: str


def _extract_side(
    model: Model, side: _SideInput, sensor: str, video: Input, video_clip: StoredClip
) -> FeaturesOrError:
    """The side's features for the time that ``video_clip`` covers."""
    extractor = model.side_extractors[side.name]
    kind = model.sides[side.name].extractor.kind
    is_video = side.value is video
    if kind == "flow":
        signal = model.signals[sensor]
        clip = video_clip if is_video else read_entire_clip(signal, side.name, side.value)
        return extractor.extract_flow(clip)

    def build_request(uri: str) -> SideRequest:
        recording = Recording.from_location(uri, side.sample_rate, sensor)
        video_source = Source(recording if is_video else Recording(""))
        return SideRequest(Source(recording, WITH_VIDEO), video_source, side.speaker)

    if isinstance(side.value, str | os.PathLike):
        request = build_request(storage.resolve_uri(side.value))
        [(_, features)] = extractor.extract_features([request], lambda _: video_clip)
        return features
    if kind == "array" and isinstance(side.value, np.ndarray):
        _, side_range = build_request(side.name).locate_range(kind, video_clip)
        return extractor.extract_array(SideArray(side.value, side.sample_rate), side_range)
    if is_video:
        return ABSENT
    raise UserError(f"give {kind} as a file")
