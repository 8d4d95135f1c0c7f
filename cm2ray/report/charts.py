"""The report's images, as data URIs. They contain no user text, which goes in the captions."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.manifold import TSNE

from cm2ray.evaluation.uncertainty import Reliability
from cm2ray.report.report_data import Curve

_BLUE = "#2166ac"
_ORANGE = "#d95f02"
_GRAY = "#777777"
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "cm2ray"}
_COLORS = [
    to_hex(matplotlib.colormaps[name](index))
    for name, count in (("tab10", 10), ("tab20b", 20), ("Set2", 8))
    for index in range(count)
]


def get_class_color(class_index: int) -> str:
    return _COLORS[class_index % len(_COLORS)]


def _encode_data_uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _create_axes(width: float, height: float) -> Axes:
    axes = Figure((width, height), layout="constrained").subplots()
    axes.spines["top"].set_visible(False)
    return axes


def _encode_svg(axes: Axes) -> str:
    content = io.BytesIO()
    figure = axes.figure
    assert isinstance(figure, Figure)
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return _encode_data_uri("svg+xml", content.getvalue())


def draw_learning_curve(curve: Curve) -> str:
    axes = _create_axes(3.7, 2.6)
    epochs = [metrics["epoch"] for metrics in curve.history]
    axes.plot(epochs, [metrics["loss"] for metrics in curve.history], ".-", color=_BLUE)
    axes.set_xlabel("epoch")
    axes.set_ylabel("training loss", color=_BLUE)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.axvline(curve.kept_epoch, color=_GRAY, linestyle=":")
    if "val_loss" in curve.history[0] and not curve.metric_name:
        axes.plot(epochs, [metrics["val_loss"] for metrics in curve.history], ".-", color=_ORANGE)
        axes.set_ylabel("loss", color="black")
        axes.legend(axes.lines[::2], ["train", "val"], frameon=False)
    elif "val_score" in curve.history[0]:
        score_axes = axes.twinx()
        score_axes.plot(
            epochs, [metrics["val_score"] for metrics in curve.history], ".-", color=_ORANGE
        )
        score_axes.set_ylabel(f"{curve.metric_name} %", color=_ORANGE)
        score_axes.set_ylim(0, 103)
        score_axes.spines["top"].set_visible(False)
    return _encode_svg(axes)


def draw_calibration(bins: Reliability, metric_name: str) -> str:
    axes = _create_axes(2.7, 2.6)
    axes.plot([0, 100], [0, 100], color=_GRAY, linestyle=":")
    sizes = 10 + 200 * bins.counts / bins.counts.sum()
    axes.scatter(100 * bins.confidence, 100 * bins.accuracy, sizes, _BLUE, clip_on=False, zorder=3)
    axes.set(xlim=(0, 100), ylim=(0, 100), xlabel="confidence %", ylabel=f"{metric_name} %")
    axes.spines["right"].set_visible(False)
    return _encode_svg(axes)


def draw_feature_map(embeddings: np.ndarray, classes: np.ndarray) -> str:
    """t-SNE, with each class's number at the clip nearest to the median of the class."""
    perplexity = min(30, (len(embeddings) - 1) / 3)
    points = TSNE(perplexity=perplexity, init="random", random_state=0).fit_transform(embeddings)
    axes = _create_axes(3.7, 3.5)
    size = 30 if len(points) < 150 else 10
    axes.scatter(
        points[:, 0], points[:, 1], size, list(map(get_class_color, classes)), linewidths=0
    )
    for number in np.unique(classes):
        class_points = points[classes == number]
        distances = np.abs(class_points - np.median(class_points, 0)).sum(1)
        center = class_points[distances.argmin()]
        axes.annotate(str(number + 1), center, (3, 3), textcoords="offset points", weight="bold")
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="#dde2e8")
    return _encode_svg(axes)


def draw_label_ablation(rows: Sequence[Mapping[str, Any]]) -> str:
    """Top-1 against the number of labels per class, as the runs' mean and standard deviation."""
    axes = _create_axes(5, 3)
    label_counts = list(dict.fromkeys(str(row["labels"]) for row in rows))

    def plot_series(distilled: bool, name: str, color: str) -> None:
        series = [row for row in rows if row["taught"] == distilled]
        positions = [label_counts.index(str(row["labels"])) for row in series]
        means = [row["top1"]["mean"] or 0 for row in series]
        deviations = [row["top1"]["sd"] or 0 for row in series]
        axes.errorbar(positions, means, deviations, fmt="o-", color=color, capsize=3, label=name)

    plot_series(True, "taught by the earlier sensors", _BLUE)
    plot_series(False, "alone", _ORANGE)
    axes.set_xticks(range(len(label_counts)), label_counts)
    axes.set(ylim=(0, 105), xlabel="labels for each class", ylabel="top-1 %")
    axes.spines["right"].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    return _encode_svg(axes)


def draw_trial_curves(
    histories: Mapping[int, Sequence[Mapping[str, float]]], winner: int, key: str
) -> str:
    axes = _create_axes(5.5, 3.2)
    for number, history in histories.items():
        epochs = [metrics["epoch"] for metrics in history]
        values = [metrics[key] for metrics in history]
        if number == winner:
            axes.plot(epochs, values, color=_ORANGE, linewidth=2, zorder=3)
        else:
            axes.plot(epochs, values, color=_GRAY, linewidth=1, zorder=2)
        if history:
            axes.annotate(
                str(number), (epochs[-1], values[-1]), (3, -3), textcoords="offset points"
            )
    axes.set(xlabel="epoch", ylabel="val %" if key == "val_score" else "val loss")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines["right"].set_visible(False)
    return _encode_svg(axes)


def encode_strip(strip: np.ndarray) -> str:
    """``strip`` is an RGB image of one clip."""
    _, jpeg = cv2.imencode(".jpg", strip[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 80])
    return _encode_data_uri("jpeg", jpeg.tobytes())
