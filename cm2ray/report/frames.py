"""The mistakes' frames, as a style sheet separate from the page, because frames show people."""

from collections.abc import Sequence
from dataclasses import dataclass

from cm2ray import storage
from cm2ray.data.rows import Clip
from cm2ray.report import charts
from cm2ray.report.report_data import ReportData, TaskReportData


@dataclass(frozen=True)
class FrameStrips:
    """``css_classes`` has a class for each sensor of each clip. ``images`` has its data URI."""

    css_classes: list[dict[str, str]]
    images: dict[str, str]

    @property
    def scope(self) -> str:
        """The class that all rules require, so that another run's style sheet shows nothing."""
        return f"frames-{storage.compute_digest(self.images)}"

    def render_style_sheet(self) -> bytes:
        scope = self.scope
        rules = [
            "/* Frames from the clips in report.html. They may show people. */",
            f".{scope} .without-frames {{ display: none; }}",
            f".{scope} .with-frames {{ display: block; }}",
        ]
        for css_class, image in self.images.items():
            rules.append(f".{scope} .{css_class} {{ content: url({image}); }}")
        return "\n".join(rules).encode()


def draw_frame_strips(report: ReportData | TaskReportData, clips: Sequence[Clip]) -> FrameStrips:
    css_classes = []
    images: dict[str, str] = {}
    for clip in clips:
        class_by_sensor = {}
        for sensor, strip in report.draw_strips(clip).items():
            css_class = f"strip-{len(images)}"
            class_by_sensor[sensor] = css_class
            images[css_class] = charts.encode_strip(strip)
        css_classes.append(class_by_sensor)
    return FrameStrips(css_classes, images)
