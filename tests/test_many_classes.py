"""Timelines and plots with many classes, and with labels in other scripts."""

import warnings

import cv2
import numpy as np
import pytest
from support import CM2NET_MODEL, CM3T_MODEL, write_numbered_video

from cm2ray.evaluation import scores
from cm2ray.evaluation.segments import Segment, Segments
from cm2ray.inference.prediction import PredictionBuilder
from cm2ray.model.serialization import read_metadata
from cm2ray.report.segment_writers import create_segment_writer

CJK_LABELS = ["挥手", "揮手", "手を振る", "ジャンプ", "손흔들기"]


def test_fusion_in_slices_matches_mean_of_present_sensors(monkeypatch):
    monkeypatch.setattr(scores, "_VALUES_PER_SLICE", 20)
    rng = np.random.default_rng(0)
    rgb, ir = rng.normal(size=(2, 23, 6))
    ir[rng.random(23) < 0.3] = np.nan
    subset_scores = scores.SubsetScores.from_sensors({"rgb": rgb, "ir": ir})
    expected = np.nanmean([rgb, ir], 0)
    np.testing.assert_array_equal(subset_scores.combined, expected)
    np.testing.assert_array_equal(list(subset_scores.iterate_combined_rows()), expected)


@pytest.mark.parametrize("model", [CM2NET_MODEL, CM3T_MODEL], ids=["cm2net", "cm3t"])
def test_top_class_matches_full_prediction(model):
    metadata = read_metadata(str(model))
    builder = PredictionBuilder(metadata)
    for row in np.random.default_rng(0).normal(size=(20, metadata.task.num_outputs)):
        prediction = builder.build_prediction(row, metadata.modalities)
        expected = prediction.label, prediction.confidence
        assert builder.find_top_class(row, metadata.modalities) == expected


def draw_timeline(path, labels):
    segments = [Segment(index, index + 1, label, 0.9) for index, label in enumerate(labels)]
    create_segment_writer(str(path), force=False)(Segments(segments, len(labels), 1, 1))
    return cv2.imread(str(path))


def test_timeline_plot_has_glyphs_for_cjk_labels(tmp_path):
    """Matplotlib warns of each glyph that none of its fonts has."""
    with warnings.catch_warnings(action="error"):
        draw_timeline(tmp_path / "t.png", CJK_LABELS)


def test_timeline_plot_keeps_its_height_with_many_labels(tmp_path, monkeypatch):
    monkeypatch.setattr("cm2ray.report.segment_writers._MAX_PLOT_ROWS", 4)
    labels = [f"class {index}" for index in range(5000)]
    expected_shape = draw_timeline(tmp_path / "few.png", labels[:5]).shape
    assert draw_timeline(tmp_path / "many.png", labels).shape == expected_shape


def test_contact_sheet_draws_distinct_cjk_captions(cli, tmp_path):
    write_numbered_video(tmp_path / "a.mp4", 8)
    captions = set()
    for label in ("挥手", "喝水", "점프", "걷기"):
        (tmp_path / "m.csv").write_text(f"label,rgb\n{label},a.mp4\n")
        cli("check", tmp_path / "m.csv", "--sheet", tmp_path / f"{label}.png")
        captions.add((tmp_path / f"{label}.png").read_bytes())
    assert len(captions) == 4
