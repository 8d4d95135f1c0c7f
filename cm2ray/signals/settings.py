"""How clips are cut from recordings and augmented in training."""

import re
from dataclasses import dataclass
from typing import Literal

from cm2ray.errors import UserError, require

_MAX_TEMPORAL_VIEWS = 16


@dataclass(frozen=True)
class ClipFormat:
    """An encoder's input: ``frames`` images of ``size`` by ``size`` pixels."""

    frames: int = 8
    """The frames that the encoder sees of a clip. For a table or audio, these are steps."""
    size: int = 224
    """The frames' size in pixels. A ``transformers`` backbone brings its own."""
    framing: Literal["whole", "centre"] = "whole"
    """Squeeze the ``whole`` frame into a square, or cut out its ``centre``."""
    stride: int | None = None
    """Take the frames this far apart, from the middle of a longer clip. By default, they are spread
    over the entire clip."""
    margin: bool = True
    """Store the frames a seventh larger than ``clip.size``, to leave room for random crops. Without
    it they are resized only once, so no depth reading is blended with a missing one."""
    jpeg: bool = False
    """Pass 8-bit frames through JPEG compression, in training and in prediction alike. This makes
    the cache smaller, but every program that runs the model must repeat it."""

    def __post_init__(self) -> None:
        require(1 <= self.frames <= 256, f"frames must be from 1 to 256, not {self.frames}")
        require(8 <= self.size <= 1024, f"size must be from 8 to 1024, not {self.size}")
        require(self.stride is None or self.stride >= 1, "stride must be at least 1, or null")

    def get_sampled_fraction(self, num_frames: int) -> float:
        return min(self.frames * self.stride / num_frames, 1) if self.stride else 1

    @property
    def stored_size(self) -> int:
        """With ``margin``, 256 for a size of 224."""
        return round(self.size * 8 / 7 / 2) * 2 if self.margin else self.size


@dataclass(frozen=True)
class Views:
    """How many times a clip is sampled, and in how many crops, for its scores to be averaged."""

    temporal: int = 1
    spatial: int = 1

    @classmethod
    def parse(cls, text: str) -> Views:
        match = re.fullmatch(r"(\d{1,2})(?:[x×]([13]))?", text.lower())
        if not match or not 1 <= int(match[1]) <= _MAX_TEMPORAL_VIEWS:
            raise UserError(
                f"--views is {text!r}; give 1 to {_MAX_TEMPORAL_VIEWS} samples in time by 1 or 3 "
                "crops, such as 4x3"
            )
        return cls(int(match[1]), int(match[2] or 1))


@dataclass(frozen=True)
class Augmentation:
    """Random changes to a training clip. All frames of a clip get the same changes."""

    jitter: bool = True
    """Take the frames early, midway or late in their parts of the clip."""
    min_area: float = 0.7
    """The smallest random crop, as a fraction of the frame."""
    brightness: float = 0.2
    """The largest random change of gain."""
    flip: bool = False
    """Mirror half of the clips. This turns left into right."""
    views: int = 4
    """The views of each training clip that are stored for a frozen backbone and for prompts. The
    first is not augmented, so 1 turns augmentation off under ``frozen``."""

    def __post_init__(self) -> None:
        require(0 < self.min_area <= 1, f"min_area must be in (0, 1], not {self.min_area}")
        require(0 <= self.brightness < 1, f"brightness must be in [0, 1), not {self.brightness}")
        require(self.views >= 1, f"views must be at least 1, not {self.views}")
