"""``report.html``: a page with no script and no frames, which loads nothing from the network."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from cm2ray.escaping import escape_control_characters
from cm2ray.evaluation.formatting import format_metric, format_metric_title, format_setting
from cm2ray.evaluation.metrics import Metrics
from cm2ray.evaluation.tasks import MAIN_METRICS
from cm2ray.evaluation.uncertainty import Reliability, compute_reliability
from cm2ray.report import charts, tables, task_tables
from cm2ray.report.events import build_event_section
from cm2ray.report.frames import FrameStrips, draw_frame_strips
from cm2ray.report.report_data import (
    AGREEMENT_EXPLANATION,
    Evaluation,
    ReportData,
    TaskReportData,
    choose_evaluation,
)

REPORT_FILE = "report.html"
FRAMES_FILE = "report-frames.css"
_MIN_MAPPED_CLIPS = 5


class _AgreementRow(NamedTuple):
    split: str
    sensor: str
    metrics: Mapping[str, float]


class _FeatureMapImage(NamedTuple):
    title: str
    data_uri: str


def _format_heading(metric: str) -> str:
    title = format_metric_title(metric)
    # The title "mAP" keeps its lowercase initial.
    return title if metric == "map" else title[0].upper() + title[1:]


_templates = Environment(
    loader=PackageLoader("cm2ray.report", ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {
    "charts": charts,
    "format_heading": _format_heading,
    "format_metric": format_metric,
    "format_setting": format_setting,
    "AGREEMENT_EXPLANATION": AGREEMENT_EXPLANATION,
    "FRAMES_FILE": FRAMES_FILE,
}


def render_files(report: ReportData | TaskReportData) -> dict[str, bytes]:
    """The content of ``REPORT_FILE`` and, if any mistake has frames, of ``FRAMES_FILE``."""
    if isinstance(report, ReportData):
        page, strips = _render_run_page(report)
    else:
        page, strips = _render_task_page(report)
    files = {REPORT_FILE: page}
    if strips.images:
        files[FRAMES_FILE] = strips.render_style_sheet()
    return files


def _render_template(name: str, **values: object) -> bytes:
    return escape_control_characters(_templates.get_template(name).render(values)).encode()


def _render_task_page(report: TaskReportData) -> tuple[bytes, FrameStrips]:
    split = next(split for split in ("test", "val", "train") if split in report.metrics)
    mistakes = task_tables.find_mistakes(report, split)
    strips = draw_frame_strips(report, [mistake.clip for mistake in mistakes])
    page = _render_template(
        "task.html",
        report=report,
        split=split,
        main_metric=MAIN_METRICS[report.task.kind][0],
        breakdowns=task_tables.build_breakdowns(report, split),
        mistakes=mistakes,
        strips=strips,
    )
    return page, strips


def _render_run_page(report: ReportData) -> tuple[bytes, FrameStrips]:
    evaluation = choose_evaluation(report)
    mistakes = tables.find_mistakes(evaluation)
    strips = draw_frame_strips(report, [mistake.clip for mistake in mistakes])
    page = _render_template(
        "run.html",
        report=report,
        evaluation=evaluation,
        events=build_event_section(report),
        class_colors={name: charts.get_class_color(i) for i, name in enumerate(report.class_names)},
        metric_name="agreement" if evaluation.reference else "accuracy",
        headlines=tables.build_headlines(evaluation),
        accuracies=tables.compute_accuracies_by_split(report),
        agreements=_list_agreements(report),
        breakdowns=list(tables.build_breakdowns(evaluation)),
        confusion_matrices=[
            tables.build_confusion_matrix(evaluation, subset) for subset in evaluation.subsets
        ],
        reliabilities={
            subset: _compute_subset_reliability(evaluation, subset) for subset in evaluation.subsets
        },
        feature_maps=_draw_feature_maps(evaluation),
        mistakes=mistakes,
        strips=strips,
    )
    return page, strips


def _list_agreements(report: ReportData) -> list[_AgreementRow]:
    return [
        _AgreementRow(split, sensor, metrics)
        for split, metrics_by_sensor in reversed(list(report.metrics.items()))
        for sensor, metrics in metrics_by_sensor.items()
        if "agreement" in metrics
    ]


def _compute_subset_reliability(evaluation: Evaluation, subset: str) -> Reliability:
    rows = evaluation.select_rows(subset)
    confidence = evaluation.report.get_predictions(subset).confidence[rows]
    return compute_reliability(confidence, evaluation.get_correct_mask(subset))


def _draw_feature_maps(evaluation: Evaluation) -> list[_FeatureMapImage]:
    images = []
    for title, clip_indices, embeddings in evaluation.report.feature_maps:
        targets = evaluation.targets[clip_indices]
        has_target = targets >= 0
        if has_target.sum() >= _MIN_MAPPED_CLIPS:
            data_uri = charts.draw_feature_map(embeddings[has_target], targets[has_target])
            images.append(_FeatureMapImage(title, data_uri))
    return images


def render_splits(
    by_part: Mapping[str, Mapping[str, Metrics]],
    mean: Mapping[str, Metrics],
    warnings: Sequence[str] = (),
) -> bytes:
    """The overview page, which links to the reports of several splits."""
    metric_keys = [key for keys in MAIN_METRICS.values() for key in keys]
    metric_keys += ["agreement", "agreement_beyond_chance"]
    return _render_template(
        "splits.html", by_part=by_part, mean=mean, metric_keys=metric_keys, warnings=warnings
    )


def render_search(stages: Sequence[Mapping[str, Any]]) -> bytes:
    return _render_template("search.html", stages=stages)
