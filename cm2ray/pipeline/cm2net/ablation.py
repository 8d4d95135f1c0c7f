"""``cm2ray ablate`` for CM²-Net: Tables 3 and 4 of the paper, and accuracy by number of labels.

Each variant of a sensor follows the recipe's own earlier sensors. All are steps of one graph, so
what they share is computed once.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cm2ray.config import Settings, Tree
from cm2ray.data.rows import Clip
from cm2ray.errors import UserError
from cm2ray.evaluation.ablation import AblationRun
from cm2ray.pipeline.cm2net.initialization import find_design_difference
from cm2ray.pipeline.cm2net.model_plan import CM2NetPlan
from cm2ray.pipeline.cm2net.new_sensor import NewSensor, plan_sensor_stores, plan_sensors
from cm2ray.pipeline.cm2net.preparing import prepare_run, require_weights
from cm2ray.pipeline.cm2net.sensors import TrainedSensor
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.steps.ablation import AblationStudy, AblationVariant, list_seed_contexts
from cm2ray.pipeline.steps.model import ModelStep

INITIALIZATION_TABLE = "How a sensor starts"
PROMPT_TABLE = "Which sensors prompt"
LABEL_TABLE = "How many labels"

_NO_PROMPTS_VARIANT = "no prompts"
_NO_PROMPTS: Tree = {"loss": {"epsilon": 0}}
_NO_ORIGIN: Tree = {"encoder": {"start_from": None}}
_LABELS_ONLY: Tree = {"loss": {"epsilon": 0, "transfer": 0}}
# A few clips make short epochs, so they get more epochs. Each one costs a checkpoint.
_MAX_EPOCH_FACTOR = 5


def prepare_ablation(settings: Settings) -> tuple[list[Context], str]:
    contexts = prepare_run(settings)
    dataset = contexts[0].dataset
    if len(dataset.sensors) < 2:
        raise UserError("modalities: ablate needs a sensor that has an earlier one to prompt it")
    sensors = [name for name in dataset.sensors[1:] if name in dataset.new_sensors]
    for sensor in sensors:
        _require_prompts(contexts[0], sensor)
    for sensor in settings.ablate.weights:
        if settings.get_sensor_settings(sensor).encoder.type == "compact":
            raise UserError(
                f"ablate.weights.{sensor}: the compact encoder takes no weights. For CLIP's "
                "backbone, use the recipe laptop-clip"
            )
    require_weights(settings.ablate.weights.values())
    for split in ("test", "val"):
        datasets = (context.dataset for context in contexts)
        held_out = (dataset.select_clips(name, split) for dataset in datasets for name in sensors)
        if all(any(clip.label for clip in clips) for clips in held_out):
            return contexts, split
    raise UserError(f"ablate needs labelled clips of {', '.join(sensors)} in test or in val")


def _require_prompts(context: Context, sensor: str) -> None:
    dataset = context.dataset
    earlier = dataset.sensors[: dataset.sensors.index(sensor)]
    weights = context.settings.get_sensor_settings(sensor).loss.get_prompt_weights(earlier)
    if len(weights) < len(earlier):
        raise UserError(f"loss.epsilon or loss.omega is 0 for {sensor}, but ablate varies those")
    clips = dataset.select_clips(sensor, "train")
    if not any(clip.row in dataset.refs[name] for clip in clips for name in earlier):
        raise UserError(f"ablate needs training clips with both {sensor} and an earlier sensor")


def plan_ablation(context: Context, split: str) -> AblationStudy:
    context = plan_sensor_stores(context)
    seed_contexts = list_seed_contexts(context)
    sensors_by_seed = list(map(plan_sensors, seed_contexts))
    variants_by_seed = [
        list(_plan_variants(seed_context, sensors))
        for seed_context, sensors in zip(seed_contexts, sensors_by_seed, strict=True)
    ]
    baselines = {
        run.sensor: step for run, step in variants_by_seed[0] if run.variant == _NO_PROMPTS_VARIANT
    }
    plan = CM2NetPlan(context, sensors_by_seed[0], baselines)
    variants = [variant for variants in variants_by_seed for variant in variants]
    return AblationStudy(ModelStep(plan), variants)


def _plan_variants(context: Context, sensors: Sequence[TrainedSensor]) -> Iterator[AblationVariant]:
    for position, sensor in enumerate(sensors):
        if position and isinstance(sensor, NewSensor):
            planner = _VariantPlanner(sensor.context, sensor.sensor, sensors[:position])
            yield from _vary_initialization(planner)
            yield from _vary_prompts(planner)
    yield from _vary_label_count(context, planner)


@dataclass(frozen=True)
class _VariantPlanner:
    """``context`` has the settings of ``sensor``, which follows ``earlier``."""

    context: Context
    sensor: str
    earlier: Sequence[TrainedSensor]
    unused_rows: Collection[int] = ()

    @property
    def earlier_names(self) -> list[str]:
        return [other.sensor for other in self.earlier]

    def plan_variant(
        self, table: str, name: str, changes: Tree, **columns: object
    ) -> AblationVariant:
        context = self.context.apply_overrides(changes)
        sensor = NewSensor(context, self.sensor, self.earlier, name, self.unused_rows)
        return AblationVariant(AblationRun(table, self.sensor, name, columns), sensor.scoring_step)

    def keep_labels(self, rows: Collection[int]) -> _VariantPlanner:
        dataset = self.context.dataset.keep_labels(rows)
        return replace(self, context=replace(self.context, dataset=dataset))


def _vary_initialization(planner: _VariantPlanner) -> Iterator[AblationVariant]:
    settings, names = planner.context.settings, planner.earlier_names
    table = INITIALIZATION_TABLE
    name = f"{settings.encoder.weights} weights"
    yield planner.plan_variant(table, name, _NO_PROMPTS | _NO_ORIGIN)
    if weights := settings.ablate.weights.get(planner.sensor):
        changes = _NO_PROMPTS | {"encoder": {"start_from": None, "weights": weights}}
        yield planner.plan_variant(table, f"{weights} weights", changes)
    if difference := find_design_difference(settings, planner.earlier[0]):
        message = f"{planner.sensor} cannot start from {names[0]}: they differ in {difference}."
        planner.context.workspace.console.print(message)
    else:
        changes = _NO_PROMPTS | {"encoder": {"start_from": names[0]}}
        yield planner.plan_variant(table, f"the {names[0]} encoder", changes)
    yield planner.plan_variant(table, f"prompts from {', '.join(names)}", _NO_ORIGIN)


def _vary_prompts(planner: _VariantPlanner) -> Iterator[AblationVariant]:
    names = planner.earlier_names
    yield planner.plan_variant(PROMPT_TABLE, _NO_PROMPTS_VARIANT, _NO_PROMPTS)
    for count in range(1, len(names)):
        omega = dict.fromkeys(names, 0.0) | dict.fromkeys(names[:count], 1 / count)
        name = f"prompts from {', '.join(names[:count])}"
        yield planner.plan_variant(PROMPT_TABLE, name, {"loss": {"omega": omega}})
    yield planner.plan_variant(PROMPT_TABLE, f"prompts from {', '.join(names)}", {})


def _vary_label_count(context: Context, planner: _VariantPlanner) -> Iterator[AblationVariant]:
    """The labels of val are hidden too, since a user with so few would not spend them there."""
    settings = planner.context.settings
    clips = context.dataset.select_clips(planner.sensor, "train")
    labels = {clip.label for clip in clips} - {""}
    if not settings.ablate.labels or len(labels) < 2:
        return
    if any(isinstance(other, NewSensor) for other in planner.earlier):
        clips = _select_half(clips)
        planner = _hide_clips_from_teachers(context, planner, clips)
    rows_by_class = _shuffle_rows_by_class(clips, settings.seed)
    for count in sorted(set(settings.ablate.labels)):
        rows = {row for class_rows in rows_by_class for row in class_rows[:count]}
        few_labels = planner.keep_labels(rows)
        if count:
            epochs = _scale_epochs(planner.context, len(clips), len(rows))
            changes = _LABELS_ONLY | {"epochs": epochs}
            name = f"{count} a class, alone"
            yield few_labels.plan_variant(LABEL_TABLE, name, changes, labels=count, taught=False)
        if settings.loss.transfer:
            name = f"{count} a class, taught"
            yield few_labels.plan_variant(LABEL_TABLE, name, {}, labels=count, taught=True)
    yield planner.plan_variant(LABEL_TABLE, "all, alone", _LABELS_ONLY, labels="all", taught=False)
    yield planner.plan_variant(LABEL_TABLE, "all, taught", {}, labels="all", taught=True)


def _select_half(clips: Sequence[Clip]) -> list[Clip]:
    """Every second subject's clips or, without subjects, every second clip of each class."""
    subjects = sorted({clip.subject for clip in clips})
    if len(subjects) > 1:
        selected_subjects = set(subjects[1::2])
        return [clip for clip in clips if clip.subject in selected_subjects]
    return sorted(clips, key=lambda clip: clip.label)[1::2]


def _hide_clips_from_teachers(
    context: Context, planner: _VariantPlanner, clips: Sequence[Clip]
) -> _VariantPlanner:
    """Teachers that had trained on the labels of ``clips`` would only pass those labels on."""
    prefix = "half of train"
    other_rows = {clip.row for clip in context.dataset.clips} - {clip.row for clip in clips}
    teacher_context = replace(context, dataset=context.dataset.keep_labels(other_rows))
    teachers = plan_sensors(teacher_context.extend_title_prefix(prefix), len(planner.earlier))
    student_context = planner.context.extend_title_prefix(prefix)
    return _VariantPlanner(student_context, planner.sensor, teachers, other_rows)


def _shuffle_rows_by_class(clips: Sequence[Clip], seed: int) -> list[list[int]]:
    rows_by_class: dict[str, list[int]] = {}
    for index in np.random.default_rng(seed).permutation(len(clips)).tolist():
        clip = clips[index]
        if clip.label:
            rows_by_class.setdefault(clip.label, []).append(clip.row)
    return list(rows_by_class.values())


def _scale_epochs(context: Context, full_count: int, reduced_count: int) -> int:
    """The epochs with which ``reduced_count`` clips get about the steps of ``full_count``."""
    batch_size = context.settings.train.batch_size
    step_ratio = math.ceil(full_count / batch_size) / math.ceil(reduced_count / batch_size)
    return round(context.count_epochs(full_count) * min(step_ratio, _MAX_EPOCH_FACTOR))
