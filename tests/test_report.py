import csv
import io
import os
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import report_fixtures
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from selenium import webdriver
from sklearn import metrics as reference
from support import require_program

from cm2ray.evaluation import uncertainty
from cm2ray.evaluation.ablation import AblationRun, tabulate_ablation
from cm2ray.evaluation.metrics import compute_class_weights, describe_fusion_regression
from cm2ray.evaluation.scores import SubsetScores
from cm2ray.report import page, predictions, spreadsheet, tables
from cm2ray.report.report_data import choose_evaluation


@pytest.fixture(scope="module")
def page_loader(tmp_path_factory):
    """Opens a page in Chromium, and returns a function that runs JavaScript on it."""
    options = webdriver.ChromeOptions()
    options.binary_location = require_program(shutil.which("chromium"), "chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync disable-dev-shm-usage window-size=1280,900"
    if os.geteuid() == 0:
        flags += " no-sandbox"
    for flag in flags.split():
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(require_program(shutil.which("chromedriver"), "chromedriver"))
    with webdriver.Chrome(options, service) as browser:

        def open_page(files):
            directory = tmp_path_factory.mktemp("report")
            for name, content in files.items():
                (directory / name).write_bytes(content)
            browser.get((directory / "report.html").as_uri())
            messages = [entry["message"] for entry in browser.get_log("browser")]
            assert [m for m in messages if "css - Failed to load resource" not in m] == []
            return lambda expression: browser.execute_script(
                f"const all = s => [...document.querySelectorAll(s)]; return {expression}"
            )

        yield open_page


def get_targets_and_predictions(report, subset):
    scores = report.scores[subset]
    rows = [
        index
        for index, clip in enumerate(report.clips)
        if clip.split == "test" and not np.isnan(scores[index, 0])
    ]
    targets = [report.classes.index(report.clips[n].label) for n in rows]
    return targets, scores[rows].argmax(1)


@pytest.mark.parametrize(("num_classes", "num_clips"), [(5, 80), (34, 2000)])
def test_report_page_renders_escaped_text_and_correct_tables_in_browser(
    page_loader, num_classes, num_clips
):
    report = report_fixtures.build_report_data(num_classes, num_clips)
    run_script = page_loader(page.render_files(report))

    assert run_script("document.title") == "cm2ray report"
    assert run_script("all('script, u, h1 b, h3 i, img[src=x]').length") == 0
    text = run_script("document.body.innerText")
    assert all(
        name in text for name in [*report_fixtures.HOSTILE_NAMES, "<b>ir", "By <i>light", "+s1"]
    )
    assert run_script("all('img').length >= 6 && all('img').every(i => i.naturalWidth > 0)")
    resources = run_script("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert all(name.endswith(page.FRAMES_FILE) for name in resources)
    assert run_script("all('nav a').every(a => document.querySelector(a.hash))")

    # Nothing needs scrolling sideways, and a matrix's cells keep a size that can be read.
    assert run_script("all('html, .row > *').every(e => e.scrollWidth <= e.clientWidth + 1)")
    assert run_script("Math.min(...all('.confusion td').map(c => c.offsetWidth))") >= 20
    matrices = run_script(
        "all('.confusion').map(t => [...t.tBodies[0].rows]"
        ".map(r => [...r.querySelectorAll('td')].map(c => +c.innerText)))"
    )
    rows = run_script("all('#accuracy-test tbody tr').map(r => [...r.cells].map(c => c.innerText))")
    for subset, matrix, row in zip(report.scores, matrices, rows, strict=True):
        targets, predicted_classes = get_targets_and_predictions(report, subset)
        assert (
            matrix
            == reference.confusion_matrix(
                targets, predicted_classes, labels=range(num_classes)
            ).tolist()
        )
        assert row[0] == subset
        assert float(row[2]) == pytest.approx(
            100 * reference.accuracy_score(targets, predicted_classes), abs=0.051
        )
        recall = reference.recall_score(
            targets, predicted_classes, labels=np.unique(targets), average="macro"
        )
        assert float(row[4]) == pytest.approx(100 * recall, abs=0.051)


def test_report_page_shows_agreement_without_labels(page_loader):
    report = report_fixtures.build_report_data(5, 80, labelled=False)
    run_script = page_loader(page.render_files(report))
    same = [
        new_scores.argmax() == earlier.argmax()
        for clip, earlier, new_scores, _ in zip(report.clips, *report.scores.values(), strict=True)
        if clip.split == "test" and not np.isnan(new_scores[0])
    ]
    [(sensor, entry)] = report.metrics["test"].items()
    assert sensor == "<b>ir"
    assert (entry["agreement"], entry["unlabelled"]) == (round(100 * np.mean(same), 2), len(same))
    assert f"<b>ir agrees with rgb\n{100 * np.mean(same):.1f}%" in run_script(
        "all('.card')[0].innerText"
    )
    assert "accuracy" not in run_script("document.body.innerText").lower().replace(
        "is not accuracy", ""
    )


def test_pages_show_agreement_beyond_chance(page_loader):
    report = report_fixtures.build_report_data(5, 80, labelled=False)
    report.metrics["test"]["<b>ir"]["agreement_beyond_chance"] = 12.34
    run_script = page_loader(page.render_files(report))
    assert "12.3% beyond chance" in run_script("all('.card')[0].innerText")
    assert run_script("all('#agreement tr').map(row => row.cells[3].innerText)")[:2] == [
        "Beyond chance %",
        "12.3",
    ]
    splits_page = page.render_splits({"split_0": report.metrics}, report.metrics)
    text = page_loader({"report.html": splits_page})("document.body.innerText")
    assert "Agreement beyond chance %" in text and "<b>ir\t12.3\t12.3" in text


def test_frames_appear_only_with_same_runs_style_sheet(page_loader):
    report = report_fixtures.build_report_data(5, 80)
    files = page.render_files(report)
    assert b"image/jpeg" not in files["report.html"]
    strip_count = 2 * len(tables.find_mistakes(choose_evaluation(report)))
    get_sizes = "all('.mistake [role=img]').map(e => [e.offsetWidth, e.offsetHeight])"
    hint = f"They appear when this run's {page.FRAMES_FILE} is in the same directory"

    run_script = page_loader(files)
    # Each mistake has 2 sensors, with 6 square frames in a width of 560 pixels.
    assert run_script(get_sizes) == [[560, 93]] * strip_count
    assert hint not in run_script("document.body.innerText")

    other_frames = page.render_files(report)[page.FRAMES_FILE]
    for style_sheets in ({}, {page.FRAMES_FILE: other_frames}):
        run_script = page_loader({"report.html": files["report.html"], **style_sheets})
        assert run_script(get_sizes) == [[0, 0]] * strip_count
        assert hint in run_script("document.body.innerText")

    report.num_mistakes = 0
    assert list(page.render_files(report)) == ["report.html"]


def test_breakdowns_score_each_group_and_mistakes_sort_by_confidence():
    report = report_fixtures.build_report_data(5, 200)
    evaluation = choose_evaluation(report)
    groups_by_column = {
        breakdown.column: breakdown.groups for breakdown in tables.build_breakdowns(evaluation)
    }
    assert [group.name for group in groups_by_column["<i>light"]] == ["(empty)", "-night", "day"]
    assert [group.clip_count for group in groups_by_column["speed"]] == [25] * 4
    correct_by_row = {
        clip.row: report.classes[scores.argmax()] == clip.label
        for clip, scores in zip(report.clips, report.scores["rgb"], strict=True)
    }
    for group in groups_by_column["subject"]:
        group_correct = [
            correct_by_row[c.row]
            for c in report.clips
            if (c.split, c.subject) == ("test", group.name)
        ]
        assert (group.clip_count, group.scores[0]) == (
            len(group_correct),
            pytest.approx(100 * np.mean(group_correct)),
        )
    confidences = [
        max(confidence for _, confidence, correct in mistake.predictions.values() if not correct)
        for mistake in tables.find_mistakes(evaluation)
    ]
    assert len(confidences) == 12 and confidences == sorted(confidences, reverse=True)


def test_predictions_csv_escapes_formulas_and_parquet_keeps_values(tmp_path, monkeypatch):
    monkeypatch.setattr("cm2ray.evaluation.scores._VALUES_PER_SLICE", 35)
    report = report_fixtures.build_report_data(5, 40)
    path = str(tmp_path / "predictions.parquet")
    table = spreadsheet.write_parquet(path, predictions.iterate_prediction_tables(report))
    rows = list(csv.reader(io.StringIO(spreadsheet.encode_csv(table).decode("utf-8-sig"))))
    assert not any(cell.startswith(("=", "+", "-", "@")) for row in rows for cell in row)
    assert "'=1+1" in {cell for row in rows for cell in row}

    exact = pq.read_table(path).to_pylist()
    assert len(exact) == len(rows) - 1 == 40 + 34 + 40
    assert [row["row"] for row in exact] == sorted(row["row"] for row in exact)
    for row in exact:
        scores = report.scores[row["sensors"]][row["row"] - 2]
        odds = np.exp(scores / (0.08 if row["sensors"] == "rgb" else 0.1))
        np.testing.assert_allclose(row["probabilities"], odds / odds.sum(), rtol=1e-4)
        assert row["predicted"] == report.classes[scores.argmax()]
        assert row["correct"] == (row["predicted"] == row["label"])
        assert row["manifest_predicted"] == "x"


@given(st.lists(st.booleans(), min_size=1, max_size=60))
def test_top1_interval_matches_wilson_interval(correct):
    expected = binomtest(sum(correct), len(correct)).proportion_ci(method="wilson")
    assert uncertainty.estimate_top1(np.array(correct))[1:] == pytest.approx(
        100 * np.array(expected), abs=1e-4
    )


def test_mean1_interval_covers_true_value_on_skewed_classes():
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(10), np.geomspace(260, 2, 10).astype(int))
    recalls = rng.uniform(0.4, 0.95, 10)
    draws = rng.random((400, len(labels))) < recalls[labels]
    estimates = [uncertainty.estimate_mean1(correct, labels) for correct in draws]
    assert 0.93 < np.mean([e.low < 100 * recalls.mean() < e.high for e in estimates]) < 1
    assert 100 * (draws[0] * compute_class_weights(labels)).mean() == pytest.approx(
        estimates[0].value
    )


def test_calibration_error_is_weighted_mean_gap_over_bins():
    bins = uncertainty.compute_reliability(
        np.array([0.95, 0.95, 0.55, 0.55]), np.array([1, 0, 1, 1])
    )
    assert bins.error == pytest.approx(45)


def test_fusion_warning_appears_when_one_sensor_scores_higher_on_its_clips():
    correct_scores = [0.5, 0]
    wrong_scores = [0, 0.9]
    no_scores = [np.nan] * 2

    def get_warning(rgb, ir):
        return describe_fusion_regression(
            SubsetScores.from_sensors({"rgb": np.array(rgb), "ir": np.array(ir)}), np.zeros(4, int)
        )

    message = get_warning(
        [correct_scores] * 4, [correct_scores, correct_scores, correct_scores, wrong_scores]
    )
    assert "(rgb+ir, 75.0%) scores below rgb alone (100.0%)" in message
    assert (
        get_warning(
            [correct_scores, correct_scores, wrong_scores, wrong_scores],
            [correct_scores, no_scores, no_scores, no_scores],
        )
        == ""
    )


def test_evaluation_excludes_labelled_clips_without_new_sensor():
    report = report_fixtures.build_report_data(5, 80)
    for number, clip in enumerate(report.clips):
        if number % 7:
            clip.label = ""
    assert choose_evaluation(report).reference == "rgb"
    headlines = tables.build_headlines(choose_evaluation(report_fixtures.build_report_data(5, 80)))
    assert [headline.accuracy.clip_count for headline in headlines] == [34] * 3


def test_ablation_table_shows_mean_and_deviation(page_loader):
    trial = AblationRun("How many labels", "<b>ir", "2 a class", {"labels": 2, "taught": True})
    report = report_fixtures.build_report_data(5, 40)
    report.ablation = tabulate_ablation(
        [(trial, {"top1": v, "mean1": 50}) for v in (70, 80, 90)], "test"
    )
    assert "<b>ir\t2 a class\t80.0 ± 10.0" in page_loader(page.render_files(report))(
        "document.body.innerText"
    )
