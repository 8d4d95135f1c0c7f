"""A camera or a microphone: a network stream or a local device."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any, NamedTuple

import av
from av.container import InputContainer
from av.format import Flags

from cm2ray.errors import UserError
from cm2ray.live.feed import AUDIO_BLOCK_SAMPLES, FeedInterruptedError, Reading, Report
from cm2ray.signals.audio_decoding import SAMPLE_RATE, get_frame_samples
from cm2ray.signals.containers import DECODER_OPTIONS, select_live_video_stream
from cm2ray.signals.kinds import SensorKind

_URL = re.compile(r"(rtsps?|https?)://", re.IGNORECASE)
_DEVICE = re.compile(r"(?P<format>alsa|avfoundation|dshow):(?P<name>.+)")
_TRACK = re.compile(r"#([^#/@]+)$")
_VIDEO4LINUX = "v4l2"
_NETWORK_OPTIONS = {
    # A playlist must not name local files.
    "protocol_whitelist": "rtsp,rtsps,rtp,udp,tcp,tls,http,https,crypto",
    "analyzeduration": "500000",
}
# Unlike UDP, TCP loses no packets. PyAV warns about this option for any other protocol.
_RTSP_OPTIONS = _NETWORK_OPTIONS | {"rtsp_transport": "tcp"}
# FFmpeg invents the timestamps of these formats.
_UNTIMED_FORMATS = ("mpjpeg", "mjpeg", "jpeg_pipe")
_AUTHORIZATION_ERRORS = (av.HTTPUnauthorizedError, av.HTTPForbiddenError)
# Packets that have waited this long for the decoder are dropped, up to the next keyframe.
_MAX_PACKET_AGE_SECONDS = 2


class _ArrivedPacket(NamedTuple):
    packet: av.Packet
    arrival: float


def is_live_source(source: str) -> bool:
    return bool(_URL.match(source) or _DEVICE.match(source)) or source.startswith("/dev/video")


class LiveMediaFeed:
    """A ``Feed``. One thread receives packets, so that slow decoding never stalls the sender."""

    is_live = True
    is_recording = False

    def __init__(
        self, sensor: str, kind: SensorKind, source: str, timeout_seconds: float, report: Report
    ) -> None:
        self._sensor = sensor
        self._kind = kind
        self._source = source
        self._track = ""
        if _URL.match(source) and (track := _TRACK.search(source)):
            self._source = source[: track.start()]
            self._track = track[1]
        self._timeout_seconds = timeout_seconds
        self._report = report
        self._has_connected = False

    def iterate_readings(self) -> Iterator[Reading]:
        with self._connect() as container:
            try:
                stream = self._select_stream(container)
            except UserError as error:
                # A server that restarts may offer its tracks one after another.
                if self._has_connected:
                    raise FeedInterruptedError(str(error)) from None
                raise
            self._has_connected = True
            packets: SimpleQueue[_ArrivedPacket | str] = SimpleQueue()
            is_closing = Event()
            arguments = container, stream, packets, is_closing
            receiver = Thread(target=_receive_packets, args=arguments, daemon=True)
            receiver.start()
            try:
                yield from self._decode_packets(packets, _has_timestamps(container))
            finally:
                is_closing.set()
                receiver.join()

    def _connect(self) -> InputContainer:
        """FFmpeg's own message has the URL, so only its description of the error is shown."""
        is_url = bool(_URL.match(self._source))
        name, input_format = self._source, None if is_url else _VIDEO4LINUX
        if device := _DEVICE.match(self._source):
            name, input_format = device["name"], device["format"]
        if input_format not in (None, *",".join(av.formats_available).split(",")):
            raise UserError(f"this system has no devices of the type {input_format}")
        url_options = _RTSP_OPTIONS if name.lower().startswith("rtsp") else _NETWORK_OPTIONS
        try:
            return av.open(
                name,
                "r",
                input_format,
                options=DECODER_OPTIONS,
                container_options=url_options if is_url else {},
                timeout=self._timeout_seconds,
            )
        except av.FFmpegError as error:
            is_wrong_source = isinstance(error, _AUTHORIZATION_ERRORS) or not is_url
            if is_wrong_source and not self._has_connected:
                raise UserError(f"it cannot be opened ({error.strerror})") from None
            raise FeedInterruptedError(f"it cannot be opened ({error.strerror})") from None

    def _select_stream(self, container: InputContainer) -> av.stream.Stream:
        if container.duration and self._source.lower().startswith("http"):
            raise UserError("it is a finished recording. Download it, and give the file")
        if self._kind == "video":
            stream, warning = select_live_video_stream(container, self._track, self._sensor)
            if warning:
                self._report(warning)
            return stream
        if not container.streams.audio:
            raise UserError("it has no audio track")
        return container.streams.audio[0]

    def _decode_packets(
        self, packets: SimpleQueue[_ArrivedPacket | str], has_timestamps: bool
    ) -> Iterator[Reading]:
        resampler = av.AudioResampler("flt", rate=SAMPLE_RATE, frame_size=AUDIO_BLOCK_SAMPLES)
        is_dropping = False
        while isinstance(item := packets.get(), _ArrivedPacket):
            packet, arrival = item
            age_seconds = time.monotonic() - arrival
            if age_seconds > _MAX_PACKET_AGE_SECONDS:
                is_dropping = True
                self._report("frames are dropped, because decoding is slower than the feed")
            elif packet.is_keyframe and age_seconds < _MAX_PACKET_AGE_SECONDS / 2:
                is_dropping = False
            if is_dropping:
                continue
            for frame in _decode_packet(packet):
                if isinstance(frame, av.AudioFrame):
                    for block in resampler.resample(frame):
                        yield Reading(block.time or 0, arrival, get_frame_samples(block).T)
                elif not has_timestamps:
                    yield Reading(arrival, arrival, frame)
                elif frame.time is not None and not frame.is_corrupt:
                    yield Reading(frame.time, arrival, frame)
        raise FeedInterruptedError(item)


def _has_timestamps(container: InputContainer) -> bool:
    is_raw = Flags.no_timestamps in Flags(container.format.flags)
    return not (is_raw or container.format.name in _UNTIMED_FORMATS)


def _decode_packet(packet: av.Packet) -> list[Any]:
    """A feed that is joined between keyframes starts with packets that cannot be decoded."""
    with suppress(av.FFmpegError):
        return packet.decode()
    return []


def _receive_packets(
    container: InputContainer,
    stream: av.stream.Stream,
    packets: SimpleQueue[_ArrivedPacket | str],
    is_closing: Event,
) -> None:
    """The last item in ``packets`` says why the feed stopped."""
    reason = "it has ended"
    try:
        for packet in container.demux(stream):
            if is_closing.is_set():
                break
            packets.put(_ArrivedPacket(packet, time.monotonic()))
    except av.ExitError, av.TimeoutError:
        reason = "it has timed out"
    except av.FFmpegError as error:
        reason = f"it has failed ({error.strerror})"
    finally:
        packets.put(reason)
