"""BatchNorm whose statistics do not depend on the number of workers.

Axes: B rows, C channels.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F


def has_other_workers() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


class _SumOverWorkers(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        values = values.clone(memory_format=torch.contiguous_format)
        if has_other_workers():
            dist.all_reduce(values)
        return values

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _SumOverWorkers.apply(gradient)


class GroupBatchNorm(nn.BatchNorm3d):
    """BatchNorm over the clips of one group, across all workers, for inputs ``(B, C, ...)``.

    Rows that only pad a worker's shard are excluded, so all workers keep the same statistics for
    any number of workers. ``torch.nn.SyncBatchNorm`` takes no mask, and needs GPUs.

    ``present_B`` has an entry for each clip, which may have several consecutive rows. ``None``
    says that the input is the entire group without padding, which PyTorch normalizes faster.
    """

    present_B: Tensor | None = None

    @property
    def updates_running_statistics(self) -> bool:
        return self.weight.requires_grad

    def forward(self, inputs: Tensor) -> Tensor:
        if self.training and self.present_B is not None:
            return self._normalize_present_rows(inputs, self.present_B)
        # Under fp16, DeepSpeed converts the parameters to float16 but not the buffers.
        weight = self.weight.float()
        bias = self.bias.float()
        statistics = self.running_mean, self.running_var
        momentum = self.momentum or 0
        return F.batch_norm(inputs, *statistics, weight, bias, self.training, momentum, self.eps)

    def _normalize_present_rows(self, inputs: Tensor, present: Tensor) -> Tensor:
        present_B = present.repeat_interleave(len(inputs) // len(present))
        other_axes = tuple(range(2, inputs.ndim))
        variance_BC, mean_BC = torch.var_mean(inputs.float(), other_axes, correction=0)
        mean_BC = mean_BC.double()
        moments = torch.stack([torch.ones_like(mean_BC), mean_BC, variance_BC + mean_BC**2], 1)
        moments = torch.where(present_B[:, None, None], moments, 0).sum(0)
        count, total, squares = _SumOverWorkers.apply(moments)
        mean = total / count
        variance = (squares / count - mean**2).clamp(min=0)
        self._batch_statistics = {"running_mean": mean.detach(), "running_var": variance.detach()}
        scale = self.weight * (variance + self.eps).rsqrt()
        shift = self.bias - mean * scale
        shape = (-1,) + (1,) * len(other_axes)
        scale = scale.to(inputs.dtype).view(shape)
        shift = shift.to(inputs.dtype).view(shape)
        return torch.addcmul(shift, inputs, scale)

    def update_running_statistics(self) -> None:
        """Separate from ``forward``, which activation checkpointing runs twice."""
        for name, batch_statistic in self._batch_statistics.items():
            buffer = self.get_buffer(name)
            buffer.lerp_(batch_statistic.to(buffer.dtype), self.momentum or 0)
