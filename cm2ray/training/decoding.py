"""Decoding and augmenting JPEG frames on the training device, as ``preprocess_frames`` does.

Axes: B clips, T frames, C color channels, S and H the frame size before and after resizing.
"""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.io import ImageReadMode, decode_jpeg

# decode_jpeg moves to torchcodec after the releases of torchvision that we accept.
warnings.filterwarnings("ignore", category=DeprecationWarning, module="torchvision.io.image")


def decode_clips(clips: Sequence[Sequence[bytes]], device: torch.device) -> Tensor:
    """uint8 ``(B, T, C, S, S)``. On a GPU, nvJPEG takes all the frames in one call."""
    files = [
        torch.frombuffer(bytearray(jpeg), dtype=torch.uint8) for clip in clips for jpeg in clip
    ]
    if device.type == "cuda":
        # nvJPEG writes on a separate stream, into memory that the current stream may still read.
        torch.cuda.current_stream(device).synchronize()
    frames = torch.stack(decode_jpeg(files, ImageReadMode.RGB, device))
    return frames.unflatten(0, (len(clips), -1))


def augment_clips(frames_BTCSS: Tensor, views_B6: Tensor, size: int) -> Tensor:
    """uint8 ``(B, T, H, H, C)``. A view is a crop's top, left, height, width, gain and flip."""
    top, left, height, width, gain, flip = views_B6[:, :, None].unbind(1)
    centers = (torch.arange(size, device=views_B6.device) + 0.5) / size

    def compute_coordinates(start: Tensor, length: Tensor, fractions: Tensor) -> Tensor:
        pixels = start + torch.minimum((fractions * length).clamp(min=0.5), length - 0.5)
        return 2 * pixels / frames_BTCSS.shape[-1] - 1

    x_BH = compute_coordinates(left, width, torch.where(flip > 0, 1 - centers, centers))
    y_BH = compute_coordinates(top, height, centers)
    grid = torch.stack(torch.broadcast_tensors(x_BH[:, None], y_BH[:, :, None]), -1)
    resized = F.grid_sample(frames_BTCSS.flatten(1, 2).float(), grid, align_corners=False)
    brightened = (resized * gain[..., None, None]).round().clamp(max=255).to(torch.uint8)
    return brightened.unflatten(1, frames_BTCSS.shape[1:3]).movedim(2, -1).contiguous()
