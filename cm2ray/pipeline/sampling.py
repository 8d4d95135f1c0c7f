"""How a stage draws its clips. ``classes`` lists the training clips, then the validation clips."""

import numpy as np

from cm2ray.data.batches import BatchPlan
from cm2ray.evaluation.metrics import compute_class_weights
from cm2ray.pipeline.context import Context


def build_batch_plan(context: Context, classes: np.ndarray, train_count: int) -> BatchPlan:
    train = context.settings.train
    # Most windows of a recording show its few longest activities.
    recordings = context.dataset.manifest.recordings.values()
    is_balanced = train.balanced or any(recording.clip.split == "train" for recording in recordings)
    return BatchPlan(
        train_count,
        len(classes) - train_count,
        train.batch_size,
        train.group_size or train.batch_size,
        context.count_epochs(train_count),
        context.settings.seed,
        classes[:train_count] if is_balanced else None,
    )


def compute_val_weights(classes: np.ndarray, train_count: int) -> np.ndarray:
    """A weight for each clip, with which the validation score is a mean over the classes."""
    return np.pad(compute_class_weights(classes[train_count:]), (train_count, 0))
