"""Predicting for the samples of several requests at once."""

from collections.abc import Sequence

from cm2ray.inference.inputs import CheckedSample
from cm2ray.inference.prediction import Prediction
from cm2ray.inference.recognizer import Recognizer


def predict_with_isolation(
    recognizer: Recognizer, samples: Sequence[CheckedSample]
) -> Sequence[Prediction | Exception]:
    """Each sample's prediction or its own error. A failed batch is repeated sample by sample."""
    try:
        return recognizer.predict_samples(samples)
    except Exception as error:
        if len(samples) == 1:
            return [error]
    return [predict_with_isolation(recognizer, [sample])[0] for sample in samples]
