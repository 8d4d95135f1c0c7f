"""Writers of the files that cameras produce, and a reader of every frame of a clip."""

from pathlib import Path

import av
import numpy as np
from support import draw_numbered_frame, read_frame_number

from cm2ray.signals.frame_packing import pack_clips
from cm2ray.signals.recordings import Recording
from cm2ray.signals.settings import ClipFormat
from cm2ray.signals.spans import Span, UnreadableClipError

X265_PARAMETERS = "log-level=none:pools=none:frame-threads=1:keyint=15:min-keyint=15:scenecut=0"
# Each has a keyframe every 15 frames.
ENCODERS = {
    "h264": ("libx264", {"g": "15", "bf": "0", "sc_threshold": "0"}),
    "h264_b": ("libx264", {"g": "15", "bf": "3", "x264-params": "b-adapt=0:scenecut=0"}),
    "h264_open": ("libx264", {"g": "15", "x264-params": "open-gop=1:b-adapt=0:scenecut=0"}),
    "hevc": ("libx265", {"preset": "ultrafast", "x265-params": X265_PARAMETERS}),
    "mpeg2": ("mpeg2video", {"g": "15", "bf": "2", "qmax": "3", "sc_threshold": "1000000000"}),
    "mpeg4": ("mpeg4", {"g": "15", "bf": "2", "qmax": "3", "sc_threshold": "1000000000"}),
    "vp9": ("libvpx-vp9", {"g": "15", "deadline": "realtime"}),
    "ffv1": ("ffv1", {"g": "15", "level": "3"}),
}


def get_encoder_arguments(name):
    codec, options = ENCODERS[name]
    return {"codec": codec, "options": options}


def draw_depth_frame(number):
    """Millimeters: 1100 where the number has a white tile, and 2550 elsewhere."""
    return np.where(draw_numbered_frame(number), 1100, 2550).astype(np.uint16)


def write_tracks(path, tracks):
    """``tracks`` has a title, a codec, a pixel format and the arrays of each video track."""
    with av.open(str(path), "w") as container:
        streams = [container.add_stream(codec, 30) for _, codec, _, _ in tracks]
        for stream, (title, _, pixel_format, arrays) in zip(streams, tracks, strict=True):
            stream.cctx.height, stream.cctx.width = arrays[0].shape
            stream.cctx.pix_fmt = pixel_format
            if title:
                stream.metadata["title"] = title
        for stream, (*_, arrays) in zip(streams, tracks, strict=True):
            for array in arrays:
                array_format = "gray" if array.dtype == np.uint8 else "gray16le"
                container.mux(stream.encode(av.VideoFrame.from_ndarray(array, array_format)))
            container.mux(stream.encode())
    return str(path)


def list_packet_extents(path):
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


def join_files(target, *paths):
    Path(target).write_bytes(b"".join(Path(path).read_bytes() for path in paths))
    return str(target)


def read_clip(location, frame_count, span=Span(), **recording_fields):
    """The stored clip with ``frame_count`` frames of 48 pixels. A read error is raised."""
    recording = Recording.from_location(str(location), **recording_fields)
    [(_, clips)] = pack_clips(recording, {span}, ClipFormat(frame_count, 42, "whole"))
    if isinstance(clips, UnreadableClipError):
        raise clips
    return clips[0]


def read_numbers(location, frame_count, span=Span(), **recording_fields):
    clip = read_clip(location, frame_count, span, **recording_fields)
    if clip.is_16_bit:
        frames = np.array(clip.decode_frames())
        assert set(np.unique(frames)) <= {1100, 2550}
        return [read_frame_number(np.uint8(255) * (frame == 1100)) for frame in frames]
    return [read_frame_number(frame) for frame in clip.decode_frames()]
