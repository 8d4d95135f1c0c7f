"""Running a frozen network over stored clips."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import nn

from cm2ray import storage
from cm2ray.model.weights import WeightStore
from cm2ray.networks.float32 import use_ieee_float32
from cm2ray.runtime.interface import MapContext, MapOptions, Runtime
from cm2ray.signals.readers import FeatureStore, Reader
from cm2ray.signals.recordings import ClipRef


class ClipView(NamedTuple):
    ref: ClipRef
    view_index: int


class NetworkBuilder(Protocol):
    """A picklable description from which any process can load a network."""

    def build_network(self, weights: WeightStore) -> nn.Module: ...


def read_views(reader: Reader, views: Iterable[ClipView]) -> list[np.ndarray]:
    with ThreadPoolExecutor(storage.NUM_CONNECTIONS) as pool:
        return list(pool.map(lambda view: reader.read_view(*view), views))


@dataclass(frozen=True)
class FeatureExtractor:
    builder: NetworkBuilder
    reader: Reader
    weights_directory: str

    def compute_features(self, runtime: Runtime, title: str, refs: Sequence[ClipRef]) -> np.ndarray:
        """The output for each clip's evaluation view, in order. All of it returns to the driver."""
        views = [ClipView(ref, 0) for ref in refs]
        options = MapOptions(title, len(views), "network")
        features: dict[ClipView, np.ndarray] = {}
        for batch in runtime.map_batches(self._return_features, views, options):
            features |= batch
        return np.stack([features[view] for view in views])

    def store_features(
        self, runtime: Runtime, title: str, views: Sequence[ClipView], target: FeatureStore
    ) -> None:
        """Write the output for each of ``views`` that is missing or corrupt in ``target``."""
        options = MapOptions(title, len(views), "network")
        view_count = sum(runtime.map_batches(_StoreFeatures(self, target), views, options))
        assert view_count == len(views), f"encoded {view_count} of {len(views)} clips"

    def run_network(
        self, views: Sequence[ClipView], context: MapContext, in_bf16: bool = False
    ) -> Iterator[tuple[Sequence[ClipView], np.ndarray]]:
        """Yield each batch of ``views`` with its outputs."""
        if not views:
            return
        network = self.builder.build_network(WeightStore(self.weights_directory))
        network = network.to(context.device).eval()
        for batch in batched(views, context.get_batch_size(self.reader.shape), strict=False):
            inputs = torch.from_numpy(np.stack(read_views(self.reader, batch)))
            autocast = torch.autocast(context.device, torch.bfloat16, in_bf16)
            with torch.inference_mode(), use_ieee_float32(), autocast:
                outputs = network(inputs.to(context.device))
            yield batch, outputs.float().cpu().numpy()
            context.add_progress(len(batch))

    def _return_features(
        self, views: Sequence[ClipView], context: MapContext
    ) -> dict[ClipView, np.ndarray]:
        features: dict[ClipView, np.ndarray] = {}
        for batch, outputs in self.run_network(views, context):
            features.update(zip(batch, outputs, strict=True))
        return features


@dataclass(frozen=True)
class _StoreFeatures:
    extractor: FeatureExtractor
    target: FeatureStore

    def __call__(self, views: Sequence[ClipView], context: MapContext) -> int:
        with ThreadPoolExecutor(storage.NUM_CONNECTIONS) as pool:
            is_stored = pool.map(self._is_stored, views)
            missing = [view for view, stored in zip(views, is_stored, strict=True) if not stored]
            context.add_progress(len(views) - len(missing))
            for in_bf16 in (True, False):
                part = [v for v in missing if (v.ref.key in self.target.bf16_keys) == in_bf16]
                for batch, outputs in self.extractor.run_network(part, context, in_bf16):
                    list(pool.map(self._write_view, batch, outputs))
        return len(views)

    def _is_stored(self, view: ClipView) -> bool:
        return self.target.count_values(*view) == self.target.shape[0]

    def _write_view(self, view: ClipView, features: np.ndarray) -> None:
        self.target.write_view(view.ref, view.view_index, features)
