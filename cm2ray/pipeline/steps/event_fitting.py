"""Fitting a model's event decoders to the annotated recordings of val."""

from dataclasses import replace
from functools import partial

from cm2ray.evaluation.event_calibration import fit_decoder
from cm2ray.evaluation.window_sequences import AnnotatedWindows
from cm2ray.model.metadata import ModelMetadata
from cm2ray.pipeline.events import get_event_calibration
from cm2ray.pipeline.step import StepResults
from cm2ray.pipeline.steps.model_plan import ModelPlan


def add_event_calibration(
    metadata: ModelMetadata, plan: ModelPlan, results: StepResults
) -> ModelMetadata:
    """``plan`` has the held-out scores. Only the subsets that it calibrated get a decoder."""
    manifest = plan.context.dataset.manifest
    if plan.task.kind != "single_label":
        return metadata
    classes = plan.task.classes[0]
    calibration = get_event_calibration(plan.context, classes)
    if manifest.layout:
        students = [stage.name for stage in plan.stages if stage.is_distilled]
        calibration = calibration.add_students(classes, students)
    metadata = metadata.model_copy(update={"events": calibration})
    windows = AnnotatedWindows.from_clips(manifest, manifest.clips, "val")
    if not (windows.has_events and manifest.layout):
        return metadata
    scores = plan.load_scores(results, as_windows=True)
    decoders = dict(calibration.decoders)
    for subset in scores:
        is_frozen = set(subset.split("+")).issubset(plan.frozen_modalities)
        if is_frozen or subset not in metadata.windows.temperatures:
            continue
        model = metadata.build_event_model(subset, manifest.layout.window, manifest.layout.step)
        if settings := fit_decoder(windows, partial(scores.fuse_rows, subset), model):
            decoders[subset] = settings
    return metadata.model_copy(update={"events": replace(calibration, decoders=decoders)})
