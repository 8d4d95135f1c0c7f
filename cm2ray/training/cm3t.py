"""Training CM3T's plug-ins on one of four kinds of task.

A batch holds ``input``, ``side0``, ``side1``, ..., each with a ``<name>_present`` mask, and
``target``: a class for each of the task's heads, or a number for each output.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cm2ray.networks.adapted import AdaptedSwin, SideInput
from cm2ray.training.losses import compute_masked_mean, gather_rows


class AdaptStage(nn.Module):
    """Returns the loss in training mode, and metrics for each row in evaluation mode.

    ``kind`` is the task's kind. ``heads`` has each head's number of classes, and is empty for
    multi-label and regression tasks.
    """

    def __init__(
        self, network: AdaptedSwin, kind: str, heads: Sequence[int], side_dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.network = network
        self.kind = kind
        self.heads = list(heads)
        self.side_dropout = side_dropout

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor | dict[str, Tensor]:
        num_sides = len(self.network.sides)
        sides = [self._get_side_input(batch, f"side{index}") for index in range(num_sides)]
        outputs = self.network(batch["input"], sides)[0].float()
        present = batch["input_present"]
        with torch.autocast(outputs.device.type, enabled=False):
            losses, correct = self._evaluate_rows(outputs, batch["target"])
            if not self.training:
                score = 100.0 * correct * batch.get("weight", 1)
                return {"counted": present, "score": score, "loss": losses, "outputs": outputs}
            losses, mask = gather_rows(torch.stack([losses, present.float()], 1)).unbind(1)
            return compute_masked_mean(losses, mask.bool())

    def _get_side_input(self, batch: Mapping[str, Tensor], name: str) -> SideInput | None:
        """``None`` for a side modality of the base model that the dataset does not have."""
        if name not in batch:
            return None
        present = batch[f"{name}_present"]
        if self.training and self.side_dropout:
            present = present & (torch.rand_like(present.float()) >= self.side_dropout)
        return SideInput(batch[name], present)

    def _evaluate_rows(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's loss, and whether all heads are correct.

        A task without heads counts no row as correct, so only its loss ranks the epochs.
        """
        if not self.heads:
            if self.kind == "regression":
                losses = F.mse_loss(outputs, targets.float(), reduction="none")
            else:
                losses = F.binary_cross_entropy_with_logits(
                    outputs, targets.float(), reduction="none"
                )
            losses = losses.mean(1)
            return losses, torch.zeros_like(losses)
        head_losses = []
        head_correct = []
        for scores, classes in zip(outputs.split(self.heads, 1), targets.unbind(1), strict=True):
            head_losses.append(F.cross_entropy(scores, classes, reduction="none"))
            head_correct.append(scores.argmax(1) == classes)
        return torch.stack(head_losses).sum(0), torch.stack(head_correct).all(0)
