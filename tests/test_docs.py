"""The manual's commands, Python examples, messages, links and generated reference."""

import csv
import json
import re
import runpy
import shlex
import shutil
import sys
from contextlib import chdir
from functools import cache
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import typer
from support import CM2NET_MODEL, ROOT, run_cli, write_action_recording

from cm2ray import Recognizer
from cm2ray.cli import app
from cm2ray.config import list_known_keys, load_settings, parse_arguments
from cm2ray.model.serialization import read_metadata
from cm2ray.signals.video import decode_video

PATHS = [*sorted(ROOT.glob("*.md")), ROOT / "edge/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in PATHS}
WALKTHROUGH_PAGES = ("README.md", "docs/tutorial.md")
PAGES_WITH_EXAMPLES = {
    "docs/events.md",
    "docs/models.md",
    "docs/onnx.md",
    "docs/settings.md",
    "docs/timelines.md",
    "docs/watch.md",
}
SETUP_COMMANDS = ("make ", "source ", "ray job submit ")
RECORDED_ACTIONS = ["moving_up", "moving_left"]
# About the duration of the model's training clips.
ACTION_SECONDS = 1.4


def list_blocks(page, language=""):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)
    return [text for block_language, text in blocks if block_language == language]


def list_commands():
    """The arguments of each command and of each Ray job."""
    for page in PAGES:
        for block in list_blocks(page):
            script = re.sub(r"ray job submit -- python jobs/(\w+)\.py", r"cm2ray \1", block)
            for line in re.findall(r"^cm2ray ([^<\n]*)", script, re.MULTILINE):
                arguments = shlex.split(line, comments=True)
                yield pytest.param(page, arguments, id=" ".join([page, *arguments[:2]]))


def run_script(script):
    """Run the lines of a shell block in this process. Yields each cm2ray command's result."""
    lines = iter(script.splitlines())
    for line in lines:
        if here_document := re.fullmatch(r"cat > (\S+) <<EOF", line):
            rows = iter(lines.__next__, "EOF")
            Path(here_document[1]).write_text("".join(f"{row}\n" for row in rows))
        elif not line.startswith(SETUP_COMMANDS):
            yield run_command_line(line)


@cache
def run_command_line(line):
    """A command that the tutorial repeats from the README runs only once."""
    command, _, input_path = line.partition(" < ")
    program, *arguments = shlex.split(command)
    assert program == "cm2ray", line
    with open(input_path or "/dev/null") as stdin, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdin", stdin)
        result = run_cli(*arguments)
    assert result.returncode == 0, f"{line}\n{result.stdout}{result.stderr}"
    return result


@pytest.fixture(scope="module")
def walkthrough_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("walkthrough")


@pytest.fixture(scope="module")
def walkthrough_outputs(walkthrough_directory):
    """By page and command name, the output of the last such command."""
    outputs = {}
    with chdir(walkthrough_directory):
        for page in WALKTHROUGH_PAGES:
            for result in run_script("".join(list_blocks(page))):
                outputs[page, result.args[0]] = result.stdout
    return outputs


@pytest.fixture
def walkthrough(walkthrough_directory, walkthrough_outputs, monkeypatch):
    monkeypatch.chdir(walkthrough_directory)
    return walkthrough_outputs


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(ROOT / "scripts/generate_reference.py"))


@pytest.fixture(scope="module")
def root_command():
    return typer.main.get_command(app)


@pytest.fixture
def project(demo_manifest, tmp_path, monkeypatch):
    """A directory with the files that the guides name."""
    data = demo_manifest.parent
    (tmp_path / "runs/demo").mkdir(parents=True)
    (tmp_path / "runs/demo/data").symlink_to(data)
    for run in ("a", "demo"):
        shutil.copytree(CM2NET_MODEL, tmp_path / f"runs/{run}/model")
    for name in ("clip", "drive"):
        shutil.copy(data / "rgb/test_moving_up_0.mp4", tmp_path / f"{name}.mp4")
        shutil.copy(data / "depth/test_moving_up_0.mkv", tmp_path / f"{name}.mkv")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("page", "day"), [("README.md", "tuesday"), ("docs/tutorial.md", "friday")]
)
def test_watch_command_prints_annotated_events(walkthrough, page, day):
    lines = list(map(json.loads, walkthrough[page, "watch"].splitlines()))
    expected_events = list(csv.DictReader(Path(f"data/{day}_labels.csv").read_text().splitlines()))
    assert [line["type"] for line in lines] == ["begin", "end"] * len(expected_events)
    for line, expected in zip(lines[1::2], expected_events, strict=True):
        assert line["label"] == expected["label"]
        # A gesture lasts about 1.5 s, and a window's step is 0.28 s.
        assert line["start"] == pytest.approx(float(expected["start"]), abs=0.5)
        assert line["end"] == pytest.approx(float(expected["end"]), abs=0.5)


def test_tutorial_wristband_learns_without_changing_camera(walkthrough):
    before, after = (json.loads(Path(f"runs/{run}/metrics.json").read_text()) for run in "ab")
    assert after["test"]["rgb"] == before["test"]["rgb"]
    # This allows one wrong event of nine.
    assert after["test"]["wrist"]["events"]["f1"] > 88


def test_tutorial_shows_actual_annotations_and_check_output(walkthrough):
    [annotations] = list_blocks("docs/tutorial.md", "csv")
    assert Path("data/tuesday_labels.csv").read_text().startswith(annotations)
    [check_output] = list_blocks("docs/tutorial.md", "text")
    assert walkthrough["docs/tutorial.md", "check"].split() == check_output.split()


def test_generate_accepts_equal_file_and_rejects_different_one(walkthrough, cli, tmp_path):
    shutil.copy("data/monday.mp4", tmp_path)
    path = tmp_path / "monday_labels.csv"
    path.write_text("start,end,label\n")
    status, _, errors = cli("generate", tmp_path)
    assert status == 2 and "monday_labels.csv exists with other content" in errors
    assert set(tmp_path.iterdir()) == {tmp_path / "monday.mp4", path}
    assert path.read_text() == "start,end,label\n"


@pytest.mark.parametrize(("page", "tokens"), list(list_commands()))
def test_command_parses_and_runs_if_it_only_predicts(page, tokens, root_command, cli, request):
    command, arguments = root_command, tokens
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    assert command.make_context(tokens[0], list(arguments)).params
    if tokens[0] in ("continual", "adapt", "search", "ablate", "update"):
        assert load_settings(*parse_arguments(arguments, "laptop")).manifest
    elif tokens[0] in ("evaluate", "predict") and page in PAGES_WITH_EXAMPLES:
        request.getfixturevalue("project")
        status, output, errors = cli(*tokens)
        assert status == 0 and output, errors


def run_example(code, namespace):
    """Returns the arguments of each call of ``print``."""
    printed_rows = []
    namespace["print"] = lambda *arguments: printed_rows.append(arguments)
    exec(code, namespace)
    return printed_rows


def run_predict_command(cli, *inputs):
    status, output, errors = cli("predict", CM2NET_MODEL, *inputs, "--json")
    assert status == 0, errors
    return json.loads(output)


def test_each_page_with_python_examples_has_test():
    assert {page for page in PAGES if list_blocks(page, "python")} == PAGES_WITH_EXAMPLES


def test_prediction_example_matches_predict_command(project, cli):
    [example] = list_blocks("docs/models.md", "python")
    namespace = {"frames": np.stack([frame.to_ndarray() for frame in decode_video("clip.mkv")])}
    run_example(example, namespace)
    fused_result = run_predict_command(cli, "rgb=clip.mp4", "depth=clip.mkv")
    rgb_result = run_predict_command(cli, "rgb=clip.mp4")
    predictions = [namespace["prediction"], *namespace["predictions"]]
    assert [prediction.label for prediction in predictions] == ["moving_up"] * 3
    modalities = [prediction.modalities for prediction in predictions]
    assert modalities == [["rgb", "depth"], ["rgb", "depth"], ["rgb"]]
    expected_results = [fused_result, fused_result, rgb_result]
    for prediction, expected in zip(predictions, expected_results, strict=True):
        # The batch size changes the rounding of float32.
        assert prediction.probabilities == pytest.approx(expected["probabilities"], abs=1e-4)


def test_events_example_finds_recorded_actions(project, tmp_path):
    recordings = write_action_recording(tmp_path, RECORDED_ACTIONS, ACTION_SECONDS)
    shutil.copy(recordings["rgb"], "drive.mp4")
    [example] = list_blocks("docs/events.md", "python")
    assert [label for _, _, label, _ in run_example(example, {})] == RECORDED_ACTIONS


def test_timeline_and_stream_examples_find_recorded_actions(project, tmp_path):
    recordings = write_action_recording(tmp_path, RECORDED_ACTIONS, ACTION_SECONDS)
    shutil.copy(recordings["rgb"], "drive.mp4")
    [timeline_example] = list_blocks("docs/timelines.md", "python")
    [stream_example] = list_blocks("docs/watch.md", "python")
    segments = run_example(timeline_example, {})
    assert (segments[0][0], segments[-1][1]) == pytest.approx((0, 2 * ACTION_SECONDS))
    for index, action in enumerate(RECORDED_ACTIONS):
        midpoint = (index + 0.5) * ACTION_SECONDS
        [(_, _, label, confidence)] = [row for row in segments if row[0] <= midpoint < row[1]]
        assert label == action
        assert 0.5 <= confidence <= 1

    predictions = run_example(stream_example, {})
    labels = [label for label, _, _ in predictions if label != "unknown"]
    assert [label for label, _ in groupby(labels)] == RECORDED_ACTIONS
    threshold = read_metadata(str(CM2NET_MODEL)).windows.thresholds["rgb"]
    for label, confidence, modalities in predictions:
        assert (label == "unknown") == (confidence < threshold)
        assert modalities == ["rgb"]


def test_training_example_returns_metrics_of_equal_command(walkthrough):
    expected = json.loads(Path("runs/a/metrics.json").read_text())
    [example] = list_blocks("docs/settings.md", "python")
    namespace = {}
    run_example(example, namespace)
    assert namespace["metrics"] == expected
    assert not Path("runs/a/_previous").exists()


def test_onnx_example_matches_predict_without_jpeg(walkthrough):
    """test_export.py runs the examples on a model that has JPEG frames."""
    shutil.copy("data/friday.mp4", "clip.mp4")
    namespace = {}
    run_example(list_blocks("docs/onnx.md", "python")[0], namespace)
    assert namespace["quality"] is None
    scores = dict(zip(namespace["info"]["labels"], namespace["scores"][0], strict=True))
    expected = Recognizer.load("runs/c/model", ["rgb"]).predict(rgb="clip.mp4")
    # This is the tolerance of `cm2ray export`.
    assert scores == pytest.approx(expected.scores, abs=1e-3)


def test_each_setting_has_description(reference):
    descriptions = {item.key: item.description for item in reference["iterate_settings"]()}
    assert [key for key, description in descriptions.items() if not description] == []
    assert set(list_known_keys()) <= descriptions.keys()


def test_each_command_parameter_has_help(reference):
    for name, command in reference["iterate_commands"]():
        for parameter in reference["list_parameters"](command):
            assert parameter.help, (name, parameter.name)


def test_reference_matches_code(reference):
    for path, text in reference["render_pages"]().items():
        assert path.read_text() == text, "run `make reference`"


def test_troubleshooting_page_quotes_existing_messages():
    sources = (path.read_text() for path in ROOT.glob("cm2ray/**/*.py"))
    # A long message consists of adjacent string literals.
    source = re.sub(r'"\n\s*f?"', "", "".join(sources))
    messages = re.findall(r"^\| `([^`]+)` \|", PAGES["docs/troubleshooting.md"], re.MULTILINE)
    assert messages
    assert [message for message in messages if message not in source] == []


@pytest.mark.parametrize("page", [page for page in PAGES if not page.startswith("docs/")])
def test_links_outside_manual_have_existing_targets(page):
    """`make docs` checks the links of the pages in docs/."""
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = ((ROOT / page).parent / file).resolve() if file else ROOT / page
        assert target.exists(), file
        titles = re.findall(r"^#+ (.*)", PAGES.get(str(target.relative_to(ROOT)), ""), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert anchor in ("", *anchors), (file, anchor)
