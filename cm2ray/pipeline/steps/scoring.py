"""The step that scores the clips with one trained branch, and reading its scores."""

import io
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from cm2ray import storage
from cm2ray.data.rows import Clip
from cm2ray.errors import CorruptFileError
from cm2ray.evaluation.scores import SideSubset
from cm2ray.model.branch import BranchBuilder, BranchOutput
from cm2ray.model.side_features import ABSENT
from cm2ray.model.weights import WeightStore
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.dataset import join_keys
from cm2ray.pipeline.feature_extraction import ClipView, read_views
from cm2ray.pipeline.idle_clips import get_live_refs
from cm2ray.pipeline.step import ComputeStep, Step, StepResult, StepResults
from cm2ray.runtime.interface import MapContext, MapOptions
from cm2ray.signals.readers import ClipReader, Reader
from cm2ray.signals.recordings import ClipRef

_MAX_EMBEDDINGS = 600
_FEATURE_COUNT = 5000
_MIN_FEATURES_PER_CLASS = 20
_SCORES_FILE = "scores.npz"


class TrainedBranch(ABC):
    """What a method provides so that one sensor, with its side modalities, can be scored."""

    context: Context
    sensor: str
    side_names: Sequence[str] = ()

    @abstractmethod
    def get_cache_key_inputs(self) -> Mapping[str, object]:
        """What decides the branch's scores, including the step that gives its weights."""

    @abstractmethod
    def get_input_steps(self) -> list[Step]:
        """The steps that store what the readers read."""

    @abstractmethod
    def get_builder(self, results: StepResults) -> BranchBuilder: ...

    @abstractmethod
    def get_clip_reader(self, results: StepResults) -> ClipReader: ...

    def get_input_reader(self, results: StepResults) -> Reader:
        """What the branch takes: the clips themselves, or their stored features."""
        return self.get_clip_reader(results)

    def get_side_readers(self, results: StepResults) -> Mapping[str, Reader]:
        return {}

    def get_ablation_columns(self, results: StepResults) -> Mapping[str, object]:
        """What an ablation's table shows of this branch beside its metrics."""
        return {}


class _Sample(NamedTuple):
    position: int
    ref: ClipRef
    side_refs: Sequence[ClipRef | None]
    keeps_embedding: bool
    keeps_feature: bool


@dataclass(frozen=True)
class _ScoreSamples:
    builder: BranchBuilder
    weights_directory: str
    input_reader: Reader
    side_readers: Mapping[str, Reader]
    side_subsets: Sequence[SideSubset]

    def __call__(self, samples: Sequence[_Sample], context: MapContext) -> tuple[int, BranchOutput]:
        """The first sample's position, and the outputs with only the requested vectors."""
        branch = self.builder.build_branch(WeightStore(self.weights_directory), context.device)
        batch_size = context.get_batch_size(self.input_reader.shape)
        outputs = []
        for batch in batched(samples, batch_size, strict=False):
            views = [ClipView(sample.ref, 0) for sample in batch]
            inputs = np.stack(read_views(self.input_reader, views))
            output = branch.compute_scores(inputs, self._read_sides(batch), self.side_subsets)
            embeddings = output.embeddings[[sample.keeps_embedding for sample in batch]]
            features = output.features[[sample.keeps_feature for sample in batch]]
            outputs.append(output._replace(embeddings=embeddings, features=features))
            context.add_progress(len(batch))
        return samples[0].position, BranchOutput.concatenate(outputs)

    def _read_sides(self, batch: Sequence[_Sample]) -> dict[str, list[np.ndarray]]:
        features = {}
        for index, (name, reader) in enumerate(self.side_readers.items()):
            refs = (sample.side_refs[index] for sample in batch)
            features[name] = [reader.read_view(ref) if ref else ABSENT for ref in refs]
        return features


@dataclass(frozen=True, eq=False)
class ScoringStep(ComputeStep[StepResult]):
    """Scores the manifest's clips at ``clip_indices``, in that order, with each side subset.

    Another clip with the same content shares those scores.
    """

    kind = "scores"
    version = 4

    branch: TrainedBranch
    description: str
    clip_indices: Sequence[int]
    side_subsets: Sequence[SideSubset] = ((),)

    @property
    def title(self) -> str:
        return self.branch.context.format_title(f"score {self.description}")

    def get_cache_key_inputs(self) -> dict[str, object]:
        return {
            "branch": self.branch.get_cache_key_inputs(),
            "clips": list(map(join_keys, self._get_ref_columns(self._clips))),
            "subsets": self.side_subsets,
            "embeddings": self._embedding_positions,
            "features": self._feature_positions,
        }

    def get_data_dependencies(self) -> list[Step]:
        return self.branch.get_input_steps()

    def compute_result(self, results: StepResults) -> StepResult:
        context = self.branch.context
        function = _ScoreSamples(
            self.branch.get_builder(results),
            context.workspace.weights_directory,
            self.branch.get_input_reader(results),
            self.branch.get_side_readers(results),
            self.side_subsets,
        )
        samples = self._list_samples()
        options = MapOptions(self.title, len(samples), "network")
        outputs = dict(context.runtime.map_batches(function, samples, options))
        output = BranchOutput.concatenate([outputs[position] for position in sorted(outputs)])
        assert len(output.scores) == len(samples), f"scored {len(output.scores)} of {len(samples)}"
        uri = f"{results.get_directory(self)}/{_SCORES_FILE}"
        with storage.open_for_writing(uri) as path, open(path, "wb") as file:
            np.savez(file, allow_pickle=False, **output._asdict())
        return StepResult()

    def load_scores(
        self, results: StepResults, clips: Sequence[Clip], as_windows: bool = False
    ) -> dict[SideSubset, np.ndarray]:
        """For each side subset, a row for each clip. It is NaN without a score or a signal."""
        scores = self._load_array(results, "window_scores" if as_windows else "scores")
        padded_scores = np.concatenate([scores, np.full_like(scores[:1], np.nan)])
        scored_refs = zip(*self._get_ref_columns(self._clips), strict=True)
        positions = {refs: position for position, refs in enumerate(scored_refs)}
        live_refs = get_live_refs(self.branch.context, self.branch.sensor, clips, results)
        _, *side_refs = self._get_ref_columns(clips)
        rows = [positions.get(refs, -1) for refs in zip(live_refs, *side_refs, strict=True)]
        return {
            subset: padded_scores[rows, index] for index, subset in enumerate(self.side_subsets)
        }

    def load_full_scores(self, results: StepResults, clips: Sequence[Clip]) -> np.ndarray:
        """The scores with all side modalities. A clip that is a window gets a window's scores."""
        scores = self.load_scores(results, clips)[self.side_subsets[-1]]
        if rows := [row for row, clip in enumerate(clips) if clip.window]:
            window_scores = self.load_scores(results, clips, as_windows=True)
            scores[rows] = window_scores[self.side_subsets[-1]][rows]
        return scores

    def load_embeddings(self, results: StepResults) -> tuple[np.ndarray, np.ndarray]:
        """The indices in the manifest of up to 600 held-out clips, and their embeddings."""
        clip_indices = np.array(self.clip_indices)[self._embedding_positions]
        return clip_indices, self._load_array(results, "embeddings")

    @property
    def feature_clips(self) -> list[Clip]:
        """The training clips whose features are kept."""
        return [self._clips[position] for position in self._feature_positions]

    def load_features(self, results: StepResults) -> tuple[list[Clip], np.ndarray]:
        """Those of ``feature_clips`` that have a signal, and their features."""
        clips = self.feature_clips
        refs = get_live_refs(self.branch.context, self.branch.sensor, clips, results)
        rows = [row for row, ref in enumerate(refs) if ref]
        return [clips[row] for row in rows], self._load_array(results, "features")[rows]

    @cached_property
    def _feature_positions(self) -> list[int]:
        """An even sample of each label's training clips. Unlabelled clips span all classes."""
        positions_by_label: dict[str, list[int]] = {}
        for position, clip in enumerate(self._clips):
            if clip.split == "train" and not clip.is_ignored:
                positions_by_label.setdefault(clip.label, []).append(position)
        class_limit = _FEATURE_COUNT // max(len(positions_by_label), 1)
        kept = []
        for label, positions in positions_by_label.items():
            limit = max(class_limit, _MIN_FEATURES_PER_CLASS) if label else _FEATURE_COUNT
            kept += positions[:: math.ceil(len(positions) / limit)]
        return sorted(kept)

    @cached_property
    def _clips(self) -> list[Clip]:
        clips = self.branch.context.dataset.clips
        return [clips[index] for index in self.clip_indices]

    @cached_property
    def _embedding_positions(self) -> list[int]:
        held_out = [position for position, clip in enumerate(self._clips) if clip.split != "train"]
        candidates = held_out or list(range(len(self._clips)))
        return candidates[:: math.ceil(len(candidates) / _MAX_EMBEDDINGS)]

    def _get_ref_columns(self, clips: Sequence[Clip]) -> list[list[ClipRef | None]]:
        """The clips' references for the sensor, and then for each side modality."""
        branch = self.branch
        modalities = [branch.sensor, *branch.side_names]
        return [branch.context.dataset.get_refs(clips, name) for name in modalities]

    def _list_samples(self) -> list[_Sample]:
        embedding_positions = set(self._embedding_positions)
        feature_positions = set(self._feature_positions)
        rows = zip(*self._get_ref_columns(self._clips), strict=True)
        return [
            _Sample(
                position,
                ref,
                side_refs,
                position in embedding_positions,
                position in feature_positions,
            )
            for position, (ref, *side_refs) in enumerate(rows)
        ]

    def _load_array(self, results: StepResults, name: str) -> np.ndarray:
        """The ``.npz`` format has its own checksums."""
        uri = f"{results.get_directory(self)}/{_SCORES_FILE}"
        try:
            return np.load(io.BytesIO(storage.read_bytes(uri)))[name]
        except FileNotFoundError, BadZipFile, EOFError, KeyError, NotImplementedError, ValueError:
            raise CorruptFileError(uri) from None
