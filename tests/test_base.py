"""What `base=` rejects and plans. The runs themselves are in test_pipeline.py."""

import re
import shutil
from pathlib import Path

import pytest

from cm2ray.config import load_settings
from cm2ray.pipeline.run import METHODS, plan_report
from cm2ray.runtime.in_process import InProcessRuntime

ARGUMENTS = "continual", "demo", "base=a/model", "manifest=new.csv", "output=b"


@pytest.fixture(autouse=True)
def base_directory(model, tmp_path, monkeypatch):
    """A base with rgb and depth in a run's directory. Starting the runtime fails the test."""
    monkeypatch.setattr(InProcessRuntime, "start", lambda self: pytest.fail("the runtime started"))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, "a/model")
    (tmp_path / "a/cm2ray.json").write_text("{}")
    (tmp_path / "link").symlink_to("a")
    return tmp_path / "a"


def write_manifest(demo_manifest, rows):
    """Write ``new.csv``. Each of ``rows`` is a label, a split, and whether ir has an rgb pair."""
    directory = demo_manifest.parent
    lines = ["label,split,rgb,ir"]
    for index, (label, split, is_paired) in enumerate(rows):
        rgb = f"{directory}/rgb/train_moving_up_{index}.mp4" if is_paired else ""
        lines.append(f"{label},{split},{rgb},{directory}/ir/train_moving_up_{index}.mkv")
    Path("new.csv").write_text("\n".join(lines))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("output=a", "base: .*a/model lies inside output"),
        ("output=link", "base: .*a/model lies inside output"),
        ("output=a/model/new", "output: .* lies inside base"),
        ("cache=link/model/cache", "cache: .* lies inside base"),
        ("base=a", "base: .* is not a model directory.*Did you mean .*a/model"),
        ("modalities=[RGB]", "the base already has rgb, depth"),
        ("modalities=[thermal]", "no column for 'thermal'"),
        ("loss.transfer=0", "ir has no labels to learn from"),
        ("encoder.start_from=rgb", "ir and rgb differ in clip.frames"),
    ],
)
def test_invalid_input_is_rejected_and_the_base_is_unchanged(
    base_directory, demo_manifest, cli, argument, message
):
    write_manifest(demo_manifest, [("", "train", True)] * 3)
    paths_before = sorted(base_directory.rglob("*"))
    status, _, error = cli(*ARGUMENTS, argument)
    assert status == 2, error
    assert re.search(message, error)
    assert sorted(base_directory.rglob("*")) == paths_before


def test_error_names_a_label_that_the_base_does_not_know(demo_manifest, cli):
    misspelled_rows = [("moving_rihgt", "test", True)] * 2
    write_manifest(demo_manifest, [("007", "train", True), ("", "train", True), *misspelled_rows])
    _, _, error = cli(*ARGUMENTS)
    assert "row 4: the base does not know the label 'moving_rihgt' (2 clips)" in error
    assert "Did you mean 'moving_right'?" in error


def test_training_clips_need_a_label_or_an_earlier_sensor(demo_manifest, cli):
    unpaired_rows = [("", "train", False)] * 3
    write_manifest(demo_manifest, [("", "train", True), *unpaired_rows])
    _, _, error = cli(*ARGUMENTS)
    assert "2 labelled clips with a readable ir, or clips that an earlier sensor saw too" in error


@pytest.mark.parametrize("modalities", [None, "ir", "rgb,depth,ir"])
def test_plan_trains_only_the_new_sensor_and_encodes_no_labels(demo_manifest, capsys, modalities):
    rows = [("007", "train", False), ("", "train", True), ("", "train", True), ("", "train", False)]
    write_manifest(demo_manifest, rows)
    paths = {"base": "a/model", "manifest": "new.csv", "output": "b", "text.weights": "nowhere"}
    settings = load_settings("demo", paths | {"modalities": modalities})
    [context] = METHODS["cm2net"].prepare_run(settings)
    pending_steps = context.graph.list_pending([plan_report(context)])
    titles = [step.title for step in pending_steps if step.title.startswith(("train", "encode"))]
    assert titles == ["train ir, prompted by rgb"]
    output = capsys.readouterr().out
    assert "2 unlabelled clips learn from the earlier sensors; 1 unlabelled clips are not" in output
    assert "The base's depth cannot be a teacher" in output
