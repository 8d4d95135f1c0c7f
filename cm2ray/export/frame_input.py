"""The input of a camera's exported graph: frames of the stored size.

Axes: B clips, T frames, S and H the size in pixels before and after resizing.
"""

from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from cm2ray.signals.frame_compression import JPEG_QUALITY
from cm2ray.signals.preprocess import build_gray_levels
from cm2ray.signals.stored_clip import StoredClip
from cm2ray.signals.video_signal import VideoSignal

_FIXED_POINT_ONE = 256


class FramePreprocessing(nn.Module):
    """``preprocess_frames`` for decoded frames, to the last bit.

    One gray level can change which patches count as changed. So this module does OpenCV's exact
    bilinear resizing, whose weights are in 256ths, in integers.
    """

    def __init__(self, signal: VideoSignal) -> None:
        super().__init__()
        stored_size, size = signal.clip.stored_size, signal.clip.size
        positions = np.clip((np.arange(size) + 0.5) * stored_size / size - 0.5, 0, stored_size - 1)
        lower = np.minimum(positions.astype(np.int64), stored_size - 2)
        self.lower = nn.Buffer(torch.from_numpy(lower))
        self.upper = nn.Buffer(torch.from_numpy(lower + 1))
        weights = _FIXED_POINT_ONE * (positions - lower)
        self.weight = nn.Buffer(torch.from_numpy(weights).round().int())
        self.levels: Tensor | None
        if signal.value_range:
            self.levels = nn.Buffer(torch.from_numpy(build_gray_levels(signal.value_range)).int())
        else:
            self.levels = None

    def forward(self, frames_BTSS: Tensor) -> Tensor:
        if self.levels is None:
            pixels = frames_BTSS.int()
        else:
            pixels = self.levels[frames_BTSS.long()].unsqueeze(-1)
        for axis, weight in ((2, self.weight[:, None, None]), (3, self.weight[:, None])):
            lower = pixels.index_select(axis, self.lower)
            upper = pixels.index_select(axis, self.upper)
            pixels = lower * (_FIXED_POINT_ONE - weight) + upper * weight
        scale = _FIXED_POINT_ONE**2
        pixels_BTHH = torch.div(pixels + scale // 2, scale, rounding_mode="trunc")
        return pixels_BTHH.to(torch.uint8).expand(-1, -1, -1, -1, 3)


class FrameInput:
    """A ``GraphInput``."""

    name = "frames"

    def __init__(self, signal: VideoSignal) -> None:
        self._signal = signal

    def build_preprocessing(self) -> nn.Module:
        return FramePreprocessing(self._signal)

    def generate_clip(self, rng: np.random.Generator) -> StoredClip:
        return self._signal.convert_array(_generate_frames(self._signal, rng))

    def describe(self) -> dict[str, Any]:
        clip_format = self._signal.clip
        has_jpeg = clip_format.jpeg and not self._signal.value_range
        return {
            "kind": "video",
            "frames": clip_format.frames,
            "stride": clip_format.stride,
            "size": clip_format.stored_size,
            "framing": clip_format.framing,
            "jpeg_quality": JPEG_QUALITY if has_jpeg else None,
        }


def _generate_frames(signal: VideoSignal, rng: np.random.Generator) -> np.ndarray:
    """A disc crosses a still background, so many patches tie as unchanged."""
    size, frame_count = signal.clip.stored_size, signal.clip.frames
    low, high = signal.value_range or (0, 255)
    grid_shape, dtype = ((5, 5), "uint16") if signal.value_range else ((5, 5, 3), "uint8")
    grid = rng.uniform(low, min(high, 2**16 - 1), grid_shape)
    background = cv2.resize(grid, (size, size)).astype(dtype)
    frames = np.stack([background] * frame_count)
    start, end = rng.uniform(0, size, (2, 2))
    for frame, center in zip(frames, np.linspace(start, end, frame_count), strict=True):
        cv2.circle(frame, center.astype(int).tolist(), size // 6, (0, 0, 0), -1)
    return frames
