"""The kinds of sensor, and which kind a file or a manifest's column holds."""

import re
from collections.abc import Iterable
from typing import Literal

from cm2ray.errors import UserError
from cm2ray.signals.images import is_tiff
from cm2ray.signals.recordings import is_video, split_track

SensorKind = Literal["video", "series", "audio"]

TEXT_SERIES_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat")
SERIES_SUFFIXES = (*TEXT_SERIES_SUFFIXES, ".parquet", ".pq", ".npy")
AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".m4a", ".aac", ".ogg", ".oga", ".opus", ".wma", ".mka"),
    *(".aif", ".aiff", ".aifc", ".caf", ".au", ".amr", ".ac3", ".mp2", ".w64", ".bwf"),
)
AUDIO_NAME_PATTERN = "audio|sound|speech|voice|mic|microphone"

_CAMERA_NAME_PATTERN = "(web)?cam(era)?|video|rgbd?|colou?r|n?ir|infrared|depth|thermal"
_FILE_DESCRIPTIONS = {"video": "a video", "series": "a table or array", "audio": "an audio file"}


def has_name_token(name: str, pattern: str) -> bool:
    """Whether ``pattern`` matches one of the runs of letters in ``name``."""
    return any(re.fullmatch(pattern, token) for token in re.findall("[a-z]+", name.lower()))


def get_file_kind(location: str) -> SensorKind | None:
    """The kind by suffix. It is ``None`` for a directory of frames or an unknown suffix."""
    if location.lower().endswith(SERIES_SUFFIXES):
        return "series"
    if location.lower().endswith(AUDIO_SUFFIXES):
        return "audio"
    if is_video(split_track(location)[0]) or is_tiff(location):
        return "video"
    return None


def is_table(location: str) -> bool:
    """Whether the file is a time series other than a NumPy array."""
    return get_file_kind(location) == "series" and not location.lower().endswith(".npy")


def infer_sensor_kind(name: str, cells: Iterable[str]) -> SensorKind:
    """The kind of the column ``name``. A video counts as audio if ``name`` says so."""
    names_audio = has_name_token(name, AUDIO_NAME_PATTERN)
    names_camera = has_name_token(name, _CAMERA_NAME_PATTERN)
    video_kind: SensorKind = "audio" if names_audio and not names_camera else "video"
    examples: dict[SensorKind, str] = {}
    for cell in cells:
        if kind := get_file_kind(cell):
            examples.setdefault(video_kind if kind == "video" else kind, cell)
    if len(examples) > 1:
        listing = " and ".join(
            f"{_FILE_DESCRIPTIONS[get_file_kind(cell) or kind]} ({cell})"
            for kind, cell in examples.items()
        )
        raise UserError(f"the column {name!r} mixes {listing}. Give each sensor its own column")
    return next(iter(examples), video_kind)
