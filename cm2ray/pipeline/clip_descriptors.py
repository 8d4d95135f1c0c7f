"""The task that summarizes stored clips. This module imports no torch, so it starts quickly."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cm2ray.runtime.interface import MapContext
from cm2ray.signals.recordings import ClipRef
from cm2ray.signals.store import ClipStore

_DESCRIPTOR_PARTS = 8


@dataclass(frozen=True)
class ComputeDescriptors:
    """For each clip, how the signal's coarse values in each part of it differ from their mean."""

    store: ClipStore

    def __call__(self, refs: Sequence[ClipRef], context: MapContext) -> dict[ClipRef, np.ndarray]:
        signal = self.store.signal
        descriptors = {}
        for ref in refs:
            values = signal.reduce_inputs(signal.preprocess_clip(self.store.read_clip(ref)))
            parts = np.array_split(values - values.mean(0), min(_DESCRIPTOR_PARTS, len(values)))
            descriptors[ref] = np.concatenate([part.mean(0) for part in parts], dtype=np.float32)
            context.add_progress(1)
        return descriptors
