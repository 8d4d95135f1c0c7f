"""A model of a wristband and a microphone, trained once on generated clips."""

import wave

import numpy as np
import pytest
from support import get_executed_steps, run_cli

from cm2ray.data import demo

LABELS = ["moving_left", "moving_right", "moving_up"]
HEADER = ["time (ms)", "acc_x (g)", "acc_y (g)", "acc_z (g)"]
SECONDS = 1.2


def write_table(path, samples, header=HEADER):
    path.parent.mkdir(exist_ok=True)
    np.savetxt(path, samples, "%.4f", ",", header=",".join(header), comments="")
    return path


def render_audio(label, sample_rate, rng):
    """A tone whose frequency depends on the class, in noise."""
    times = np.arange(round(SECONDS * sample_rate)) / sample_rate
    frequency = 400 * 2 ** LABELS.index(label) * rng.uniform(0.95, 1.05)
    return 0.3 * np.sin(2 * np.pi * frequency * times) + rng.normal(0, 0.01, len(times))


def write_wave(path, samples, sample_rate=16_000):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, sample_rate, 0, "NONE", ""))
        file.writeframes((samples * 2**15).astype("<i2").tobytes())
    return path


@pytest.fixture(scope="session")
def sensor_manifest(tmp_path_factory):
    """Four training subjects and one for test. There is no val."""
    directory = tmp_path_factory.mktemp("sensors")
    rng = np.random.default_rng(0)
    lines = ["label,subject,split,wrist,mic"]
    for number, label in enumerate(LABELS * 20):
        write_table(directory / f"{number}.csv", demo.render_wristband(label, SECONDS, rng))
        write_wave(directory / f"{number}.wav", render_audio(label, 16_000, rng))
        subject = number // 12
        split = "test" if subject == 4 else "train"
        lines.append(f"{label},s{subject},{split},{number}.csv,{number}.wav")
    (directory / "manifest.csv").write_text("\n".join(lines))
    return directory / "manifest.csv"


@pytest.fixture(scope="session")
def sensor_arguments(tiny_clip):
    return "laptop", f"text.weights={tiny_clip}", "train.steps=80"


@pytest.fixture(scope="session")
def sensor_output(sensor_manifest, sensor_arguments, tmp_path_factory):
    output = tmp_path_factory.mktemp("output")
    result = run_cli(
        "continual", *sensor_arguments, f"manifest={sensor_manifest}", f"output={output}"
    )
    assert "calibration: train wrist" in get_executed_steps(result)
    return output


@pytest.fixture(scope="session")
def sensor_export(sensor_output, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sensor_export")
    result = run_cli("export", sensor_output / "model", "--out", directory)
    assert result.returncode == 0, result.stderr
    return directory
