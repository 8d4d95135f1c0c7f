"""The tasks that compute a side modality's features and store them."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from cm2ray import storage
from cm2ray.data.side_alignment import SideRequest
from cm2ray.model.metadata import ExtractorSpec
from cm2ray.model.side_features import ABSENT, SideExtractor
from cm2ray.runtime.interface import MapContext
from cm2ray.signals.liveness import NoSignalError
from cm2ray.signals.readers import FeatureStore
from cm2ray.signals.recordings import ClipRef, Source
from cm2ray.signals.spans import UnreadableClipError
from cm2ray.signals.store import ClipStore
from cm2ray.signals.stored_clip import StoredClip

# The requests for one of a side's files, which one task reads once.
FileRequests = Mapping[SideRequest, ClipRef]


@dataclass(frozen=True)
class StoreSideFeatures:
    spec: ExtractorSpec
    weights_directory: str
    clip_store: ClipStore
    video_refs: Mapping[Source, ClipRef]
    target: FeatureStore

    def __call__(
        self, files: Sequence[FileRequests], context: MapContext
    ) -> tuple[dict[str, int], dict[str, str]]:
        """By clip key, the width of the features, which is 0 if there are none, and the errors."""
        refs = {request: ref for requests in files for request, ref in requests.items()}
        widths = self._read_stored_widths(list(refs.values()))
        missing_requests = [request for request, ref in refs.items() if ref.key not in widths]
        context.add_progress(len(refs) - len(missing_requests))
        extractor = SideExtractor(
            self.spec, self.clip_store.signal, self.weights_directory, context.device
        )
        errors = {}
        for request, features in extractor.extract_features(missing_requests, self._read_video):
            ref = refs[request]
            if isinstance(features, NoSignalError):
                features = ABSENT
            if isinstance(features, UnreadableClipError):
                errors[ref.key] = str(features)
            else:
                self.target.write_view(ref, 0, features)
                widths[ref.key] = features.shape[1]
            context.add_progress(1)
        return widths, errors

    def _read_stored_widths(self, refs: Sequence[ClipRef]) -> dict[str, int]:
        with ThreadPoolExecutor(storage.NUM_CONNECTIONS) as pool:
            counts = zip(refs, pool.map(self.target.count_values, refs), strict=True)
            return {ref.key: count // self.spec.steps for ref, count in counts if count is not None}

    def _read_video(self, source: Source) -> StoredClip:
        return self.clip_store.read_clip(self.video_refs[source])
