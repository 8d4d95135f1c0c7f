"""The steps within an epoch at which the workers read the loss and may write a checkpoint."""

import time

import torch
from torch import distributed as dist

_MAX_POLL_INTERVAL_SECONDS = 10


class CheckpointTimer:
    """All workers must save at the same step, so they use rank 0's elapsed time.

    That time is broadcast only at ``next_poll_step``, because each broadcast synchronizes the GPU.
    """

    def __init__(self, interval_seconds: float, step: int, device: torch.device) -> None:
        self._interval_seconds = interval_seconds
        self._device = device
        self._last_save_time = self._last_poll_time = time.monotonic()
        self._last_poll_step = step
        self.next_poll_step = step + 1

    def record_save(self) -> None:
        self._last_save_time = time.monotonic()

    def poll_checkpoint_due(self, step: int) -> bool:
        """All workers must call this together, at or after ``next_poll_step``, which it updates."""
        now = time.monotonic()
        seconds_since_save = now - self._last_save_time
        seconds_per_step = (now - self._last_poll_time) / (step - self._last_poll_step)
        times = torch.tensor(
            [seconds_since_save, seconds_per_step], dtype=torch.float32, device=self._device
        )
        if dist.is_initialized():
            dist.broadcast(times, 0)
        seconds_since_save, seconds_per_step = times.tolist()

        poll_interval_seconds = min(self._interval_seconds, _MAX_POLL_INTERVAL_SECONDS)
        steps_until_poll = int(poll_interval_seconds / max(seconds_per_step, 1e-6))
        self._last_poll_time = now
        self._last_poll_step = step
        self.next_poll_step = step + max(steps_until_poll, 1)
        return seconds_since_save >= self._interval_seconds
