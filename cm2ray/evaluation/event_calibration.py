"""What a model stores about its events, and fitting the decoder's settings by event F1."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cm2ray.data.manifest import Manifest
from cm2ray.data.timing import BACKGROUND, Gaps
from cm2ray.evaluation.event_decoding import DecoderSettings, EventModel
from cm2ray.evaluation.transitions import fit_transition_costs
from cm2ray.evaluation.window_sequences import AnnotatedWindows, ScoreGetter

# A model of cut clips has no background class, and is confident only near an action's middle.
_CLIP_MODEL_SETTINGS = DecoderSettings(switch_cost=0.05, margin=0.25, exclusion=0.67)
# Its threshold lies this fraction of the way from chance to certainty.
_CLIP_MODEL_CONFIDENCE = 0.42
# Its student on uncut pairs has learned to be uncertain between events.
_STUDENT_CONFIDENCE = 0.22
# Training draws the background no more often than any other class, and a rest can be brief.
_BACKGROUND_MODEL_SETTINGS = DecoderSettings(switch_cost=0.5, background_weight=2.0)
_CANDIDATES = {
    "switch_cost": (0.1, 0.25, 0.5, 1.0, 2.0),
    "transition_weight": (0.0, 0.25, 0.5, 1.0),
    "threshold": (0.0, 0.1, 0.25, 0.4, 0.6),
    "background_weight": (0.5, 1.0, 2.0, 4.0, 8.0),
}
# val has few events, so a smaller gain in F1 is no reason to leave a default.
_MIN_GAIN = 1.5


@dataclass(frozen=True)
class EventCalibration:
    """``step`` and ``transition_costs`` are set if the model's first run had annotations.

    ``decoders`` has the fitted settings, by subset of modalities.
    """

    gaps: Gaps = "background"
    step: float | None = None
    transition_costs: list[list[float]] | None = None
    decoders: dict[str, DecoderSettings] = field(default_factory=dict)

    @classmethod
    def from_manifest(cls, manifest: Manifest, classes: Sequence[str]) -> EventCalibration:
        """From the annotations of train, before any fitting."""
        layout = manifest.layout
        if not layout:
            return cls()
        recordings = [
            annotations
            for clip, _, annotations in manifest.recordings.values()
            if annotations and clip.split == "train"
        ]
        if not recordings:
            return cls(layout.gaps)
        return cls(layout.gaps, layout.step, fit_transition_costs(recordings, classes, layout))

    def pad_classes(self, class_count: int) -> EventCalibration:
        """A change to or from an added class has no extra cost. The idle state stays last."""
        if self.transition_costs is None:
            return self
        costs = np.array(self.transition_costs)
        indices = [len(costs) - 1] * (class_count + 1 - len(costs))
        costs = np.insert(np.insert(costs, indices, 0, 0), indices, 0, 1)
        return replace(self, transition_costs=costs.tolist())

    def add_students(self, classes: Sequence[str], sensors: Sequence[str]) -> EventCalibration:
        """With decoders for ``sensors``, if they were distilled from a model of cut clips."""
        if BACKGROUND in classes or self.step is not None:
            return self
        settings = _build_clip_model_settings(classes, _STUDENT_CONFIDENCE)
        return replace(self, decoders=self.decoders | dict.fromkeys(sensors, settings))

    def build_model(
        self, classes: Sequence[str], subset: str, temperature: float, window: float, step: float
    ) -> EventModel:
        costs = np.array(self.transition_costs) if self.transition_costs else None
        settings = self.decoders.get(subset) or self._choose_default_settings(classes)
        return EventModel(classes, window, step, temperature, settings, costs)

    def _choose_default_settings(self, classes: Sequence[str]) -> DecoderSettings:
        if BACKGROUND in classes:
            return _BACKGROUND_MODEL_SETTINGS
        if self.step is not None:
            return DecoderSettings()
        return _build_clip_model_settings(classes, _CLIP_MODEL_CONFIDENCE)


def _build_clip_model_settings(classes: Sequence[str], confidence: float) -> DecoderSettings:
    chance = 1 / len(classes)
    return replace(_CLIP_MODEL_SETTINGS, threshold=chance + confidence * (1 - chance))


def fit_decoder(
    windows: AnnotatedWindows, get_scores: ScoreGetter, model: EventModel
) -> DecoderSettings | None:
    """Improve the settings of ``model`` one at a time. ``None`` if no recording has scores."""

    def compute_f1(settings: DecoderSettings) -> float | None:
        return windows.compute_figures(get_scores, replace(model, settings=settings)).get("f1")

    best = model.settings
    best_f1 = compute_f1(best)
    if best_f1 is None:
        return None
    names = ["switch_cost", "threshold"]
    if model.transition_costs is not None:
        names.append("transition_weight")
    if BACKGROUND in model.classes:
        names.append("background_weight")
    for name in names:
        candidates = [replace(best, **{name: value}) for value in _CANDIDATES[name]]
        f1_by_candidate = {candidate: compute_f1(candidate) or 0 for candidate in candidates}
        winner = max(candidates, key=f1_by_candidate.__getitem__)
        if f1_by_candidate[winner] >= best_f1 + _MIN_GAIN:
            best, best_f1 = winner, f1_by_candidate[winner]
    return best
