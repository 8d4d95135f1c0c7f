"""A stage's optimizer settings, learning-rate schedule and precision."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from cm2ray.errors import require

Precision = Literal["fp32", "bf16", "fp16"]
FrozenPrecision = Literal["fp32", "bf16"]

_MIN_AUTO_EPOCHS = 10


@dataclass(frozen=True)
class TrainSettings:
    batch_size: int = 32
    """The most clips in a step, over all workers. An epoch is divided evenly into steps."""
    group_size: int | None = None
    """The clips in one forward pass, over all workers. They are each other's negatives. By default,
    this is the batch size. A smaller group accumulates gradients."""
    lr: float = 1e-5
    """AdamW's learning rate, which has cosine decay."""
    new_lr: float | None = None
    """The learning rate of the layers after the backbone. By default, it is ``train.lr``."""
    weight_decay: float = 0.05
    """AdamW's weight decay. Biases and norms have none."""
    warmup: float = 0.0
    """The fraction of the steps in which the learning rate rises."""
    max_grad_norm: float = 0.0
    """The limit for gradient clipping. 0 turns it off."""
    balanced: bool = False
    """Draw each class equally often, and choose the epoch by Mean-1. An epoch keeps its length. The
    windows of uncut recordings are always drawn so."""
    patience: int | None = None
    """Stop after this many epochs without a gain on ``val``."""
    steps: int = 1000
    """The optimizer steps that ``epochs=auto`` aims at."""
    # Each epoch ends with a checkpoint, and a few clips gain nothing from more.
    max_epochs: int = 200
    """The most epochs that ``epochs=auto`` takes."""

    def __post_init__(self) -> None:
        require(self.batch_size >= 2, f"batch_size must be at least 2, not {self.batch_size}")
        group = self.group_size
        require(
            group is None or (group >= 2 and self.batch_size % group == 0),
            f"group_size must be at least 2 and divide batch_size ({self.batch_size}), not {group}",
        )
        require(self.lr > 0, f"lr must be above 0, not {self.lr}")
        require(
            self.new_lr is None or self.new_lr > 0, f"new_lr must be above 0, not {self.new_lr}"
        )
        require(self.weight_decay >= 0, f"weight_decay must be 0 or more, not {self.weight_decay}")
        require(
            0 <= self.warmup < 1, f"warmup is a fraction of the steps in [0, 1), not {self.warmup}"
        )
        require(
            self.max_grad_norm >= 0,
            f"max_grad_norm must be 0 (off) or more, not {self.max_grad_norm}",
        )
        require(
            self.patience is None or self.patience >= 1,
            f"patience must be at least 1, or null, not {self.patience}",
        )
        require(self.steps >= 1, f"steps must be at least 1, not {self.steps}")
        require(self.max_epochs >= 1, f"max_epochs must be at least 1, not {self.max_epochs}")

    def count_epochs(self, clip_count: int) -> int:
        """The value of ``epochs=auto`` for ``clip_count`` training clips."""
        steps_per_epoch = max(math.ceil(clip_count / self.batch_size), 1)
        epochs = math.ceil(self.steps / steps_per_epoch)
        return min(max(epochs, _MIN_AUTO_EPOCHS), self.max_epochs)

    def scale_backbone_learning_rate(self, factor: float) -> Self:
        """The layers after the backbone keep their learning rate."""
        return replace(self, lr=self.lr * factor, new_lr=self.new_lr or self.lr)

    def compute_learning_rate_factor(self, step: int, num_steps: int) -> float:
        """A linear warm-up, then cosine decay towards 0."""
        warmup_steps = round(self.warmup * num_steps)
        if step < warmup_steps:
            return (step + 1) / (warmup_steps + 1)
        return (1 + math.cos(math.pi * (step - warmup_steps) / (num_steps - warmup_steps))) / 2
