"""One stage of CM²-Net (Wang et al., 2024): a new sensor learns from text and earlier sensors.

A batch holds ``input``, ``target`` (a class, or -1 for none) and ``prompt0``, ``prompt1``, ...
from the earlier sensors, each input with a ``<name>_present`` mask. For score transfer it has
``teacher``, the earlier sensors' scores, and it may have a ``weight`` for each row of validation.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cm2ray.networks.sensor import Projection, Sensor, SensorEmbeddings
from cm2ray.training.loss_settings import Objective
from cm2ray.training.losses import (
    compute_classification_loss,
    compute_contrastive_loss,
    compute_transfer_loss,
    gather_rows,
)


class LearnedLabels(nn.Module):
    """The first stage's label embeddings w (Eq. 1): a trainable head on fixed text features."""

    def __init__(self, text_features: Tensor, embedding_width: int, center: bool) -> None:
        super().__init__()
        if center:
            # Sentences that differ in one word have cosines near 0.99. Removing the common part
            # is a shift and a scale that the head could learn, but only over many steps.
            text_features = text_features - text_features.mean(0)
            text_features = text_features / text_features.square().mean().sqrt()
        self.text_features = nn.Buffer(text_features, persistent=False)
        self.head = Projection(text_features.shape[1], embedding_width)

    def forward(self) -> Tensor:
        return self.head(self.text_features)


class FixedLabels(nn.Module):
    """Later stages freeze the label embeddings, or the earlier sensors' scores would drift."""

    def __init__(self, embeddings: Tensor) -> None:
        super().__init__()
        self.embeddings = nn.Buffer(embeddings, persistent=False)

    def forward(self) -> Tensor:
        return self.embeddings


class Prompt(nn.Module):
    """The mapping M of Eq. 12, on an earlier sensor's stored features.

    If ``earlier`` is set to that frozen sensor, the module takes the sensor's input instead.
    """

    def __init__(self, in_width: int, out_width: int) -> None:
        super().__init__()
        self.mapping = Projection(in_width, out_width)
        self.earlier: Sensor | None = None

    def train(self, mode: bool = True) -> Self:
        """The earlier sensor stays in evaluation mode."""
        self.training = mode
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.no_grad():
            feature = self.earlier(inputs)[0] if self.earlier else inputs
        return self.mapping(feature)


class _GatheredGroup(NamedTuple):
    """The rows of all workers. ``targets`` is 0 in rows without a label."""

    targets: Tensor
    present: Tensor
    labelled: Tensor
    prompt_masks: list[Tensor]
    embedding: Tensor
    window_embedding: Tensor
    # The output of each prompt, then the normalized feature. Empty if the stage has no prompts.
    features: list[Tensor]


def _gather_group(
    embeddings: SensorEmbeddings, prompt_features: list[Tensor], batch: Mapping[str, Tensor]
) -> _GatheredGroup:
    """Gather with two collective operations, for any number of prompts."""
    masks = [batch["input_present"]]
    masks += [batch[f"prompt{index}_present"] for index in range(len(prompt_features))]
    targets, *flags = gather_rows(torch.stack([batch["target"], *masks], 1)).unbind(1)
    present, *prompt_masks = (flag.bool() for flag in flags)

    parts = [embeddings.embedding, embeddings.window_embedding, *prompt_features]
    if prompt_features:
        parts.append(F.normalize(embeddings.feature.float(), dim=-1))
    widths = [part.shape[1] for part in parts]
    embedding, window_embedding, *features = gather_rows(torch.cat(parts, 1)).split(widths, 1)
    return _GatheredGroup(
        targets=targets.clamp(min=0),
        present=present,
        labelled=present & (targets >= 0),
        prompt_masks=prompt_masks,
        embedding=embedding,
        window_embedding=window_embedding,
        features=features,
    )


class Stage(nn.Module):
    """Returns the loss in training mode, and metrics for each row in evaluation mode."""

    def __init__(
        self,
        sensor: Sensor,
        labels: LearnedLabels | FixedLabels,
        prompts: Sequence[Prompt],
        objective: Objective,
    ) -> None:
        super().__init__()
        self.sensor = sensor
        self.labels = labels
        self.objective = objective
        self.prompts = nn.ModuleList(prompts)
        self.loss_terms: dict[str, Tensor] = {}

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor | dict[str, Tensor]:
        embeddings = self.sensor(batch["input"], batch["input_present"])
        labels = self.labels()
        if not self.training:
            with torch.autocast(labels.device.type, enabled=False):
                metrics = self._compute_metrics(embeddings.embedding @ labels.T, batch)
                return metrics | {"outputs": embeddings.window_embedding @ labels.T}
        prompt_features = [
            prompt(batch[f"prompt{index}"]) for index, prompt in enumerate(self.prompts)
        ]
        with torch.autocast(labels.device.type, enabled=False):
            group = _gather_group(embeddings, prompt_features, batch)
            return self._compute_loss(group, labels, batch)

    def _compute_loss(
        self, group: _GatheredGroup, labels: Tensor, batch: Mapping[str, Tensor]
    ) -> Tensor:
        """Eq. 10. ``loss_terms`` gets each term without its weight."""
        objective = self.objective
        tau = objective.tau
        scores = group.embedding @ labels.T
        class_loss = compute_classification_loss(
            scores, group.targets, group.labelled, tau, objective.smoothing
        )
        loss = (1 - objective.text_weight) * class_loss
        target_labels = labels[group.targets]
        text_loss = compute_contrastive_loss(target_labels, group.embedding, group.labelled, tau)
        loss = loss + objective.text_weight * text_loss
        terms = {"class_loss": class_loss, "text_loss": text_loss}
        for index, weight in enumerate(objective.prompt_weights):
            paired = group.present & group.prompt_masks[index]
            prompt_loss = compute_contrastive_loss(
                group.features[index], group.features[-1], paired, tau
            )
            loss = loss + weight * prompt_loss
            terms[f"prompt_loss_{index + 1}"] = prompt_loss

        window_scores = group.window_embedding @ labels.detach().T
        window_loss = compute_classification_loss(window_scores, group.targets, group.labelled, tau)
        if objective.transfer_weight:
            unlabelled = group.present & ~group.labelled
            earlier_scores = gather_rows(batch["teacher"].float())
            teacher = earlier_scores.lerp(scores.detach(), objective.own_share)
            transfer_loss = compute_transfer_loss(scores, teacher, unlabelled, objective.smoothing)
            loss = loss + objective.transfer_weight * transfer_loss
            terms["transfer_loss"] = transfer_loss
            window_loss = window_loss + compute_transfer_loss(window_scores, teacher, unlabelled)
        if self.sensor.window:
            # This adds the window readout's gradient, and leaves the loss value unchanged.
            loss = loss + (window_loss - window_loss.detach())
        self.loss_terms = {name: term.detach() for name, term in terms.items()}
        return loss

    def _compute_metrics(self, scores: Tensor, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        targets = batch["target"]
        return {
            "counted": batch["input_present"],
            "score": 100.0 * (scores.argmax(1) == targets) * batch.get("weight", 1),
            "loss": F.cross_entropy(
                scores / self.objective.tau, targets.clamp(min=0), reduction="none"
            ),
        }
