"""The optical flow of a clip, as a side modality of CM3T."""

from itertools import pairwise

import numpy as np

from cm2ray.signals.preprocess import fit_value_range, preprocess_frames
from cm2ray.signals.stored_clip import StoredClip

# Flow is clipped at this fraction of the frame size: 16 pixels in 224.
_FLOW_BOUND = 1 / 14
_MIN_FLOW_SIZE = 32


def compute_flow_images(clip: StoredClip, size: int, method: str) -> np.ndarray:
    """The flow from each sampled frame to the next as uint8 images of x, y and magnitude."""
    import cv2

    size = max(size, _MIN_FLOW_SIZE)
    value_range = fit_value_range([clip]) if clip.is_16_bit else None
    frames = preprocess_frames(clip, size, value_range)
    pairs = pairwise(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames)
    if method == "tvl1":
        from skimage.registration import optical_flow_tvl1

        fields = [np.dstack(list(optical_flow_tvl1(*pair)[::-1])) for pair in pairs]
    else:
        dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        fields = [dis.calc(*pair, None) for pair in pairs]  # type: ignore[call-overload]
    flow = np.stack(fields) / (_FLOW_BOUND * size)
    channels = [(flow + 1) / 2, np.linalg.norm(flow, axis=-1, keepdims=True)]
    return (255 * np.concatenate(channels, -1).clip(0, 1)).round().astype(np.uint8)
