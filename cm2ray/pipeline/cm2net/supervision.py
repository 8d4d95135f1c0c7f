"""Which clips a new sensor trains on, and their targets: labels, or the teachers' scores."""

from collections.abc import Collection, Sequence

import numpy as np

from cm2ray import storage
from cm2ray.data.rows import Clip
from cm2ray.errors import UserError
from cm2ray.evaluation.scores import fuse_scores
from cm2ray.pipeline.cm2net.sensors import TrainedSensor
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.idle_clips import get_live_refs
from cm2ray.pipeline.step import StepResults
from cm2ray.training.loss_settings import TRANSFER_TAU

_MIN_PROBABILITY = 1e-4


class Supervision:
    """Training takes labelled clips, and others that an earlier sensor has too.

    Validation takes the labelled clips, unless they are fewer than both the classes and the others.
    """

    def __init__(
        self,
        context: Context,
        sensor: str,
        earlier: Sequence[TrainedSensor],
        unused_rows: Collection[int],
    ) -> None:
        self._context = context
        self._sensor = sensor
        self._table = (
            context.dataset.teacher_probabilities if context.settings.loss.transfer else {}
        )
        loss = context.settings.loss
        self.prompt_weights = loss.get_prompt_weights([other.sensor for other in earlier])
        self.prompt_sources = [other for other in earlier if other.sensor in self.prompt_weights]
        self._paired_sensors = earlier if loss.transfer else self.prompt_sources
        self.train_clips = self._select_train_clips(unused_rows)
        self.val_clips = self._select_val_clips()
        self.clips = self.train_clips + self.val_clips
        self.unlabelled_clips = [clip for clip in self.clips if not clip.label]
        self.teachers = list(earlier) if self.unlabelled_clips else []
        self.has_teacher = bool(self.unlabelled_clips)
        self.is_distilled = any(not clip.label for clip in self.train_clips)

    def describe_unlabelled_clips(self) -> str:
        """A sentence on the sensor's training clips that have no label, if there are any."""
        distilled_count = sum(not clip.label for clip in self.train_clips)
        available_clips = self._context.dataset.select_clips(self._sensor, "train")
        unused_count = sum(not clip.is_ignored for clip in available_clips) - len(self.train_clips)
        parts = []
        if distilled_count:
            teacher = "the teacher's table" if self._table else "the earlier sensors"
            parts.append(f"{distilled_count} unlabelled clips learn from {teacher}")
        if unused_count:
            parts.append(f"{unused_count} unlabelled clips are not used, as they have no teacher")
        return f"{self._sensor}: {'; '.join(parts)}." if parts else ""

    def select_live_clips(self, results: StepResults, clips: Sequence[Clip]) -> list[Clip]:
        """Those in which the sensor has a signal, with a label or a teacher that has a signal."""
        refs = get_live_refs(self._context, self._sensor, clips, results)
        teacher_refs = [teacher.get_live_refs(results, clips) for teacher in self.teachers]
        rows = zip(clips, refs, *teacher_refs, strict=True)
        return [
            clip
            for clip, ref, *teachers in rows
            if ref and (clip.label or clip.row in self._table or any(teachers))
        ]

    def get_label_indices(self, clips: Sequence[Clip]) -> np.ndarray:
        """-1 for a clip without a label."""
        indices = {label: index for index, label in enumerate(self._context.dataset.classes)}
        return np.array([indices.get(clip.label, -1) for clip in clips])

    def compute_teacher_scores(self, results: StepResults, clips: Sequence[Clip]) -> np.ndarray:
        steps = (teacher.scoring_step for teacher in self.teachers)
        all_scores = [step.load_full_scores(results, clips) for step in steps]
        if self._table:
            all_scores.append(self._compute_table_scores(clips))
        return np.nan_to_num(fuse_scores(all_scores)).astype(np.float32)

    def describe_table(self) -> str:
        """What a cache key holds of the teacher's table."""
        if not self._table:
            return ""
        scores = self._compute_table_scores(self.unlabelled_clips)
        return storage.compute_digest(scores.tobytes().hex())

    def _compute_table_scores(self, clips: Sequence[Clip]) -> np.ndarray:
        """Their softmax at ``TRANSFER_TAU`` gives the table's probabilities."""
        scores = np.full((len(clips), len(self._context.dataset.classes)), np.nan)
        for index, clip in enumerate(clips):
            if clip.row in self._table:
                logits = np.log(self._table[clip.row].clip(min=_MIN_PROBABILITY))
                scores[index] = TRANSFER_TAU * (logits - logits.mean())
        return scores

    def _is_paired(self, clip: Clip) -> bool:
        """Whether ``clip`` has no label, and an earlier sensor or the table can supervise it."""
        if clip.label or clip.is_ignored:
            return False
        refs = self._context.dataset.refs
        has_sensor = any(clip.row in refs[other.sensor] for other in self._paired_sensors)
        return has_sensor or clip.row in self._table

    def _select_train_clips(self, unused_rows: Collection[int]) -> list[Clip]:
        clips = self._context.dataset.select_clips(self._sensor, "train")
        clips = [clip for clip in clips if clip.label or self._is_paired(clip)]
        clips = [clip for clip in clips if clip.row not in unused_rows]
        if not self._context.settings.loss.transfer and not any(clip.label for clip in clips):
            raise UserError(f"loss.transfer is 0, but {self._sensor} has no labels to learn from")
        if len(clips) < 2:
            raise UserError(
                f"{self._sensor} needs 2 training clips with a label or an earlier sensor"
            )
        return clips

    def _select_val_clips(self) -> list[Clip]:
        classes = set(self._context.dataset.classes)
        clips = self._context.dataset.select_clips(self._sensor, "val")
        labelled = [clip for clip in clips if clip.label in classes]
        paired = [clip for clip in clips if self._is_paired(clip)]
        return labelled if len(labelled) >= min(len(classes), len(paired)) else paired
