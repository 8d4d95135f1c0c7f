"""The Python interface to a trained model."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import batched

import numpy as np

from cm2ray import storage
from cm2ray.errors import UserError
from cm2ray.evaluation.segments import Events, Segments, WindowSettings
from cm2ray.inference.events import find_events
from cm2ray.inference.inputs import CheckedSample, File, Input, list_rate_names, read_sample
from cm2ray.inference.prediction import Prediction, PredictionBuilder
from cm2ray.inference.sliding_window import find_segments
from cm2ray.inference.streaming import Stream
from cm2ray.model.model import Model, Sample
from cm2ray.model.serialization import read_inference_metadata


class Recognizer:
    """A trained model: ``Recognizer.load(directory).predict(rgb="clip.mp4").label``.

    ``unknown_label`` stands for no prediction. It is never one of ``classes``.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self._builder = PredictionBuilder(model.metadata)
        self.modalities = model.modalities
        self.classes = self._builder.classes
        self.unknown_label = self._builder.unknown_label

    @classmethod
    def load(
        cls, folder: File, modalities: Collection[str] | None = None, device: str | None = None
    ) -> Recognizer:
        """Open a model directory, with all its sensors or only some, on a GPU if there is one."""
        return cls(Model(folder, modalities, device))

    def predict(self, /, **inputs: Input | float | None) -> Prediction:
        """Recognize one clip from any of the sensors.

        Each is a file, a directory of frames, or the entire clip as an array. ``None`` means
        missing. A camera's array is uint8 RGB ``(T, H, W, 3)``, or gray ``(T, H, W)`` as uint8 or
        uint16. A time series is ``(samples, channels)``. Audio also needs ``NAME_sample_rate``.
        """
        [prediction] = self.predict_samples([read_sample(self.model, inputs)])
        return prediction

    def predict_batch(self, /, **inputs: Sequence[Input | None] | np.ndarray) -> list[Prediction]:
        """``predict`` for several clips: each sensor gets a list, or an array with a row a clip."""
        for name, values in inputs.items():
            if isinstance(values, str) or not isinstance(values, Sequence | np.ndarray):
                raise UserError(f"{name}: give a list with an entry for each clip")
        clip_counts = {len(values) for values in inputs.values()}
        if len(clip_counts) != 1:
            raise UserError("Give each sensor an entry for each clip, with None for a missing one")

        def read_clip(index: int) -> CheckedSample:
            try:
                return read_sample(self.model, {name: inputs[name][index] for name in inputs})
            except UserError as error:
                raise UserError(f"clip {index}: {error}") from None

        samples = map(read_clip, range(clip_counts.pop()))
        predictions = []
        for batch in batched(samples, self.model.batch_size, strict=False):
            predictions += self.predict_samples(batch)
        return predictions

    def timeline(
        self,
        /,
        *,
        window: float | None = None,
        step: float | None = None,
        threshold: float | None = None,
        **recordings: File | float | None,
    ) -> Segments:
        """Labelled segments of recordings of any length, which start at the same moment."""
        return find_segments(self.model, recordings, WindowSettings(window, step, threshold))

    def events(
        self,
        /,
        *,
        window: float | None = None,
        step: float | None = None,
        threshold: float | None = None,
        **recordings: File | float | None,
    ) -> Events:
        """The events in recordings of any length, which start at the same moment."""
        return find_events(self.model, recordings, WindowSettings(window, step, threshold))

    def stream(
        self,
        window: float | None = None,
        step: float | None = None,
        threshold: float | None = None,
        **sample_rates: float,
    ) -> Stream:
        """Takes frames and samples as the sensors give them, and predicts once a step.

        A microphone needs its ``NAME_sample_rate``.
        """
        return Stream(self.model, WindowSettings(window, step, threshold), sample_rates)

    def sample(self, /, **inputs: Input | float | None) -> Sample:
        """What the networks get from the arguments of ``predict``: frames, and side features."""
        return read_sample(self.model, inputs).sample

    def predict_samples(self, checked_samples: Sequence[CheckedSample]) -> list[Prediction]:
        all_scores = self.model.compute_scores([checked.sample for checked in checked_samples])
        predictions = []
        for scores, (sample, notes, durations) in zip(all_scores, checked_samples, strict=True):
            prediction = self._builder.build_prediction(scores, list(sample), notes)
            predictions.append(replace(prediction, seconds=max(durations, default=None)))
        return predictions


def load_for_inputs(directory: File, input_names: Collection[str]) -> Recognizer:
    """Load no more sensors than a call with these names needs.

    A side may come from the video without being named, and its network loads only on first use.
    """
    metadata = read_inference_metadata(storage.resolve_uri(directory))
    if metadata.sides:
        return Recognizer.load(directory)
    rate_names = list_rate_names(input_names)
    return Recognizer.load(directory, [name for name in input_names if name not in rate_names])
