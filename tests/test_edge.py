"""cm2ray-edge: its wheel, run with only its own dependencies importable."""

import json
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from sensor_fixtures import render_audio, write_table, write_wave
from support import CM2NET_MODEL, ROOT, write_action_recording

from cm2ray.data import demo

EDGE_PROJECT = tomllib.loads((ROOT / "edge/pyproject.toml").read_text())["project"]
# Python starts without the environment's .pth files, and finds only these packages in it.
RUNNER = """
import sys
from importlib.machinery import PathFinder

ALLOWED = "{allowed}".split()

class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, ["{site}"]) if name in ALLOWED else None

sys.meta_path.append(Finder)
sys.path.insert(0, "{target}")
from cm2ray.cli import main
main()
"""
ALLOWED = (
    "av numpy onnxruntime PIL pydantic pydantic_core annotated_types typing_extensions "
    "typing_inspection pysubs2 rich pygments markdown_it mdurl safetensors typer annotated_doc "
    "shellingham"
)


@pytest.fixture(scope="module")
def run_edge(tmp_path_factory):
    root = tmp_path_factory.mktemp("edge")
    for name in ("cm2ray", "edge"):
        shutil.copytree(ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--target", root / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, root / "edge"], check=True)
    code = RUNNER.format(
        allowed=ALLOWED, site=np.__path__[0][: -len("/numpy")], target=root / "site"
    )

    def run_command(*arguments):
        command = [sys.executable, "-SP", "-c", code, *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    return run_command


def test_both_distributions_have_one_version_and_the_same_requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for key in ("version", "requires-python", "scripts"):
        assert EDGE_PROJECT[key] == project[key]
    extras = EDGE_PROJECT["optional-dependencies"].values()
    assert set(EDGE_PROJECT["dependencies"]).union(*extras) <= set(project["dependencies"])


def test_edge_gives_the_full_packages_results_for_cameras(run_edge, cm2net_export, cli, tmp_path):
    files = write_action_recording(tmp_path, ["moving_left", "moving_up"], 1.4)
    inputs = [f"{name}={path}" for name, path in files.items()]
    for options in ([], ["--events", "--force", "--out", tmp_path / "events.csv"]):
        arguments = "predict", cm2net_export, *inputs, "--json", *options
        result = run_edge(*arguments)
        assert result.stdout == cli(*arguments)[1] != "", result.stderr
    assert '"type": "end"' in run_edge("watch", cm2net_export, *inputs).stdout


def test_edge_reads_tables_and_audio(run_edge, sensor_export, tmp_path):
    rng = np.random.default_rng(1)
    table = write_table(tmp_path / "a.csv", demo.render_wristband("moving_up", 1.2, rng))
    audio = write_wave(tmp_path / "a.wav", render_audio("moving_left", 44_100, rng), 44_100)
    for argument, label in ((f"wrist={table}", "moving_up"), (f"mic={audio}", "moving_left")):
        result = run_edge("predict", sensor_export, argument, "--json")
        assert json.loads(result.stdout)["label"] == label, result.stderr
    assert "exported as float32" in run_edge("info", sensor_export).stdout


def test_edge_names_what_it_lacks(run_edge, sensor_export, tmp_path):
    (tmp_path / "a.parquet").write_bytes(b"PAR1")
    commands = {
        "extra `parquet`": ("predict", sensor_export, f"wrist={tmp_path}/a.parquet"),
        "`cm2ray export` writes": ("predict", CM2NET_MODEL, "rgb=a.mp4"),
        "only runs exported models": ("continual", "demo"),
        "needs the package cm2ray": ("serve", sensor_export),
    }
    for message, arguments in commands.items():
        result = run_edge(*arguments)
        assert result.returncode == 2 and message in result.stderr, result.stderr
    assert run_edge("--version").stdout == f"cm2ray {EDGE_PROJECT['version']}\n"
