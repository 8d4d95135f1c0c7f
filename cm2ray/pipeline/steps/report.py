"""The step that renders a model's report and its table of predictions."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from cm2ray.data.manifest import UncutRecording
from cm2ray.data.rows import Clip
from cm2ray.errors import CorruptFileError
from cm2ray.evaluation.event_metrics import EventComparison
from cm2ray.evaluation.window_sequences import AnnotatedWindows
from cm2ray.pipeline.step import ComputeStep, Step, StepResult, StepResults
from cm2ray.pipeline.steps.ablation import AblationStep
from cm2ray.pipeline.steps.model import ModelStep
from cm2ray.pipeline.steps.store import describe_recording_warnings
from cm2ray.report.report_data import Curve, FeatureMap, ReportData, TaskReportData
from cm2ray.signals.checksums import open_checked_for_writing, read_large_checked, write_checked

_logger = logging.getLogger(__name__)
_TILE_COUNT = 8
_TILE_SIZE = 96


class ReportResult(StepResult):
    files: list[str]
    errors: list[str]

    @property
    def is_reusable(self) -> bool:
        return not self.errors


def _write_predictions(report: ReportData | TaskReportData, directory: str) -> list[str]:
    from cm2ray.report import predictions, spreadsheet

    with open_checked_for_writing(f"{directory}/predictions.parquet") as path:
        table = spreadsheet.write_parquet(path, predictions.iterate_prediction_tables(report))
    write_checked(f"{directory}/predictions.csv", spreadsheet.encode_csv(table))
    return ["predictions.csv", "predictions.parquet"]


def _write_page(report: ReportData | TaskReportData, directory: str) -> list[str]:
    from cm2ray.report import page

    files = page.render_files(report)
    for name, content in files.items():
        write_checked(f"{directory}/{name}", content)
    return list(files)


@dataclass(frozen=True, eq=False)
class ReportStep(ComputeStep[ReportResult]):
    kind = "report"
    version = 3
    result_type = ReportResult

    model_step: ModelStep
    ablation_step: AblationStep | None = None
    data_changes: Sequence[str] = ()

    @property
    def title(self) -> str:
        return self.model_step.context.format_title("write the report")

    def get_cache_key_inputs(self) -> dict[str, object]:
        context = self.model_step.context
        return {
            "model": self.model_step,
            "variants": self.ablation_step,
            "columns": [[clip.row, clip.subject, clip.extra] for clip in context.dataset.clips],
            "notes": [*context.dataset.notes, *self.data_changes],
            "settings": context.settings.report,
        }

    def get_data_dependencies(self) -> list[Step]:
        return list(self.model_step.plan.list_feature_maps().values())

    def compute_result(self, results: StepResults) -> ReportResult:
        get_report = cache(partial(self._build_report_data, results))
        file_names = []
        errors = []
        for description, write in (("predictions", _write_predictions), ("page", _write_page)):
            try:
                file_names += write(get_report(), results.get_directory(self))
            except CorruptFileError:
                raise
            except Exception as error:
                # The model is finished, and must be published whatever went wrong here.
                _logger.exception("Rendering the report's %s failed", description)
                errors.append(f"the {description} failed with {error!r}")
        return ReportResult(files=file_names, errors=errors, note="; ".join(errors))

    def read_files(self, results: StepResults) -> dict[str, bytes]:
        directory = results.get_directory(self)
        return {name: read_large_checked(f"{directory}/{name}") for name in results[self].files}

    def _build_report_data(self, results: StepResults) -> ReportData | TaskReportData:
        plan = self.model_step.plan
        model = results[self.model_step]
        metadata = model.metadata
        branches = [step.branch for step in plan.scoring_steps]
        side_names = [name for branch in branches for name in branch.side_names]
        fields: dict[str, Any] = {
            "clips": plan.context.dataset.clips,
            "sensors": [branch.sensor for branch in branches] + side_names,
            "scores": plan.load_scores(results),
            "temperatures": metadata.temperatures,
            "metrics": model.metrics,
            "draw_strips": partial(self._draw_strips, results),
            "num_mistakes": plan.context.settings.report.mistakes,
            "curves": self._list_curves(results),
            "lineage": metadata.lineage,
            "notes": self._list_notes(results),
            "ablation": results[self.ablation_step].tables if self.ablation_step else None,
        }
        if plan.task.kind != "single_label":
            fields["notes"] = [*self.data_changes, *fields["notes"]]
            return TaskReportData(**fields, task=plan.task, targets=plan.targets)
        feature_maps = [
            FeatureMap(title, *step.load_embeddings(results))
            for title, step in plan.list_feature_maps().items()
        ]
        return ReportData(
            **fields,
            classes=plan.task.classes[0],
            default_temperature=metadata.default_temperature,
            num_new_sensors=plan.added_modality_count,
            trained_jointly=plan.trains_jointly,
            feature_maps=feature_maps,
            compare_events=partial(self._compare_events, results),
            unchanged=model.unchanged,
            warning=" ".join([*self.data_changes, model.warning]).strip(),
        )

    def _compare_events(
        self, results: StepResults, split: str, subset: str
    ) -> list[tuple[UncutRecording, EventComparison]]:
        plan = self.model_step.plan
        manifest = plan.context.dataset.manifest
        assert manifest.layout
        window, step, _ = manifest.layout
        model = results[self.model_step].metadata.build_event_model(subset, window, step)
        get_scores = partial(plan.load_scores(results, as_windows=True).fuse_rows, subset)
        windows = AnnotatedWindows.from_clips(manifest, manifest.clips, split)
        return list(windows.compare_recordings(get_scores, model))

    def _draw_strips(self, results: StepResults, clip: Clip) -> dict[str, np.ndarray]:
        plan = self.model_step.plan
        strips = {}
        for step in plan.scoring_steps:
            sensor = step.branch.sensor
            if ref := plan.context.dataset.refs[sensor].get(clip.row):
                reader = step.branch.get_clip_reader(results)
                inputs = reader.read_view(ref)
                strips[sensor] = reader.store.signal.draw_inputs(inputs, _TILE_COUNT, _TILE_SIZE)
        return strips

    def _list_curves(self, results: StepResults) -> list[Curve]:
        curves = []
        for stage in self.model_step.plan.stages:
            result = results[stage.training_step]
            curves.append(Curve(stage.name, result.history, result.best["epoch"], result.measure))
        return curves

    def _list_notes(self, results: StepResults) -> list[str]:
        plan = self.model_step.plan
        notes = [*plan.context.dataset.notes, *describe_recording_warnings(plan.context, results)]
        if count := len(results[self.model_step].excluded):
            notes.append(
                f"Left out as unreadable or without a signal: {count}, listed in excluded.json."
            )
        return notes + plan.list_notes(results)
