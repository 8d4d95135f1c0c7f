"""Opening media files, and choosing one of their video tracks."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition

from cm2ray.signals.pixels import MAX_FRAME_SIZE, is_16_bit_format
from cm2ray.signals.spans import UnreadableClipError

_CONTAINER_OPTIONS = {
    # A playlist with a video's name must not reach the network.
    "protocol_whitelist": "file",
    # FFmpeg would take a clock that restarts for an overflow, and add 26 hours to it.
    "correct_ts_overflow": "0",
}
# FFmpeg allocates no larger frame, not even while it probes the file. It pads each dimension.
DECODER_OPTIONS = {"max_pixels": str((MAX_FRAME_SIZE + 128) ** 2)}

_STILL_DISPOSITIONS = Disposition.attached_pic | Disposition.timed_thumbnails
_SENSOR_KINDS = {
    **dict.fromkeys(("rgb", "color", "colour"), "color"),
    **dict.fromkeys(("ir", "nir", "infrared"), "infrared"),
    "depth": "depth",
}


@contextmanager
def open_media(path: str) -> Iterator[InputContainer]:
    try:
        with av.open(
            Path(path), "r", options=DECODER_OPTIONS, container_options=_CONTAINER_OPTIONS
        ) as container:
            yield container
    except av.FFmpegError as error:
        raise UnreadableClipError(f"it cannot be decoded ({error.strerror})") from None


def demux_packets(container: InputContainer, *streams: av.stream.Stream) -> Iterator[av.Packet]:
    """The packets that hold data, up to the end of the file or to where it is truncated."""
    with suppress(av.InvalidDataError, av.EOFError):
        yield from (packet for packet in container.demux(*streams) if packet.size)


def list_video_streams(container: InputContainer) -> list[av.VideoStream]:
    """The video tracks without cover images, and with the default track first."""
    streams = [
        stream for stream in container.streams.video if not stream.disposition & _STILL_DISPOSITIONS
    ]
    return sorted(
        streams,
        key=lambda stream: (stream.frames == 1, Disposition.default not in stream.disposition),
    )


def select_video_stream(
    container: InputContainer, track: str, sensor: str
) -> tuple[av.VideoStream, str]:
    """The track named ``track``, or else the one for ``sensor``, and a warning if it is a guess."""
    if track:
        return _find_requested_stream(container, track), ""
    streams = list_video_streams(container)
    if len(streams) > 1:
        streams = _exclude_thumbnails(container, streams)
    return _select_sensor_stream(container, streams, sensor)


def select_live_video_stream(
    container: InputContainer, track: str, sensor: str
) -> tuple[av.VideoStream, str]:
    """``select_video_stream`` for a feed, which cannot be read twice to find its thumbnails."""
    if track:
        return _find_requested_stream(container, track), ""
    return _select_sensor_stream(container, list_video_streams(container), sensor)


def _select_sensor_stream(
    container: InputContainer, streams: list[av.VideoStream], sensor: str
) -> tuple[av.VideoStream, str]:
    if not streams:
        raise UnreadableClipError("it has no video stream that can be decoded")
    if len(streams) == 1:
        return streams[0], ""
    matches = _match_sensor(streams, sensor)
    if len(matches) == 1:
        return matches[0], ""
    advice = f"Choose one by adding #TRACK to the file's name: {_describe_tracks(container)}"
    if _get_sensor_kinds(sensor) - {"color"}:
        raise UnreadableClipError(f"it is unclear which of its video tracks is {sensor}. {advice}")
    stream = (matches or streams)[0]
    number = container.streams.video.index(stream)
    return stream, f"it has {len(streams)} video tracks, and #{number} was read. {advice}"


def _get_title(stream: av.VideoStream) -> str:
    tags = {name.casefold(): value for name, value in stream.metadata.items()}
    title = tags.get("title") or tags.get("name") or tags.get("handler_name", "")
    # QuickTime starts a handler's name with its length.
    return "".join(filter(str.isprintable, title)).strip()


def _split_name(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", name.casefold())


def _get_sensor_kinds(name: str) -> set[str]:
    return {_SENSOR_KINDS[token] for token in _split_name(name) if token in _SENSOR_KINDS}


def _match_sensor(streams: list[av.VideoStream], sensor: str) -> list[av.VideoStream]:
    """The tracks that suit ``sensor`` by title, else by the kind in their title, else by format."""
    kinds = _get_sensor_kinds(sensor)
    by_title = [
        stream
        for stream in streams
        if sensor and _split_name(_get_title(stream)) == _split_name(sensor)
    ]
    by_kind = [stream for stream in streams if kinds & _get_sensor_kinds(_get_title(stream))]
    unnamed = [stream for stream in streams if not _get_sensor_kinds(_get_title(stream))]
    by_format = []
    if kinds == {"depth"}:
        by_format = list(filter(_is_16_bit_stream, unnamed))
    elif kinds == {"color"}:
        by_format = [stream for stream in unnamed if not _is_16_bit_stream(stream)]
    return by_title or by_kind or by_format


def _is_16_bit_stream(stream: av.VideoStream) -> bool:
    return bool(stream.cctx and stream.cctx.format and is_16_bit_format(stream.cctx.format))


def _exclude_thumbnails(
    container: InputContainer, streams: list[av.VideoStream]
) -> list[av.VideoStream]:
    """A thumbnail is a track of one frame. Not every container has frame counts in its header."""
    packet_counts: Counter[int] = Counter()
    with open_media(container.name) as copy:
        for packet in demux_packets(copy, *copy.streams.video):
            packet_counts[packet.stream_index] += 1
            if all(packet_counts[stream.index] > 1 for stream in streams):
                break
    return [stream for stream in streams if packet_counts[stream.index] > 1] or streams


def _find_requested_stream(container: InputContainer, track: str) -> av.VideoStream:
    matches = [
        stream
        for number, stream in enumerate(container.streams.video)
        if track.casefold() in (str(number), _get_title(stream).casefold())
    ]
    if len(matches) != 1:
        raise UnreadableClipError(
            f"#{track} names {len(matches)} of its video tracks: {_describe_tracks(container)}"
        )
    return matches[0]


def _describe_tracks(container: InputContainer) -> str:
    return ", ".join(
        f"#{number} {_get_title(stream)}".strip()
        for number, stream in enumerate(container.streams.video)
    )
