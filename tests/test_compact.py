"""The compact video encoder: its box, its planes, its recipes and a run from training to export."""

import json

import cv2
import numpy as np
import pytest
import torch
from support import get_executed_steps, run_cli

from cm2ray import UserError
from cm2ray.config import load_settings, parse_arguments
from cm2ray.model.serialization import read_metadata
from cm2ray.networks.compact_inputs import CompactInputs
from cm2ray.networks.convert import build_initial_state_dict
from cm2ray.networks.sensor import build_trunk
from cm2ray.networks.settings import CompactArchitecture, EncoderSettings, EncoderSpec
from cm2ray.networks.subject_box import locate_subject

SIZE = 48
CAMERA_KEYS = ("epochs", "clip", "augment", "encoder", "loss", "train")


def load_arguments(*arguments):
    return load_settings(*parse_arguments([*arguments, "manifest=a.csv", "output=a"]))


def get_camera_settings(settings):
    return {key: getattr(settings, key) for key in CAMERA_KEYS}


def convert_to_frames(levels):
    return torch.from_numpy(levels)[None, ..., None].expand(-1, -1, -1, -1, 3)


def draw_body(left=20, level=150):
    """A rectangle without a background, in front of which a hand moves down."""
    levels = np.zeros((4, SIZE, SIZE), np.uint8)
    levels[:, 14:34, left : left + 8] = level
    for index, frame in enumerate(levels):
        frame[16 + 4 * index : 20 + 4 * index, left + 2 : left + 6] = level - 30
    return levels


def build_backbone(frame_count, size):
    torch.manual_seed(0)
    architecture, state = build_initial_state_dict(None, EncoderSettings(type="compact"), size)
    return build_trunk(EncoderSpec(architecture, frame_count, None, False), state)


def test_box_follows_opencv_moments_of_readings():
    levels = draw_body(left=12)
    moments = cv2.moments(levels[0], binaryImage=True)
    mean = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    deviation_y = np.sqrt(moments["mu02"] / moments["m00"])
    center, half_size = locate_subject(torch.from_numpy(levels)[None], is_16_bit=True)
    # Still pixels keep a small weight, which is worth a fraction of a pixel.
    expected_center = mean - [0, 0.25 * deviation_y]
    assert (center[0].numpy() + 1) * SIZE / 2 - 0.5 == pytest.approx(expected_center, abs=0.2)
    expected_half_size = 2.1 * deviation_y * np.array([0.6, 1])
    assert half_size[0].numpy() * SIZE / 2 == pytest.approx(expected_half_size, abs=0.2)


@pytest.mark.parametrize("is_16_bit", [False, True])
def test_box_surrounds_motion_on_full_background(is_16_bit):
    rng = np.random.default_rng(0)
    levels = np.stack([rng.integers(150, 250, (SIZE, SIZE), np.uint8)] * 4)
    levels[::2, 30:40, 8:18] = 60
    if is_16_bit:
        levels[rng.random(levels.shape) < 0.05] = 0
    center, half_size = locate_subject(torch.from_numpy(levels)[None], is_16_bit)
    assert (center[0].numpy() + 1) * SIZE / 2 == pytest.approx([13, 34], abs=1)
    assert half_size[0].numpy() * SIZE / 2 == pytest.approx([6, 6], abs=1)


@pytest.mark.parametrize("is_16_bit", [False, True])
@pytest.mark.parametrize("camera", ["blank", "still", "moving"])
def test_box_is_entire_frame_without_local_motion(camera, is_16_bit):
    scene = np.random.default_rng(0).integers(48, 256, (SIZE, 2 * SIZE), np.uint8)
    if camera == "blank":
        scene[:] = 0
    offsets = range(8) if camera == "moving" else [0] * 8
    levels = np.stack([scene[:, offset : offset + SIZE] for offset in offsets])
    center, half_size = locate_subject(torch.from_numpy(levels)[None], is_16_bit)
    assert center.tolist() == [[0, 0]] and half_size.tolist() == [[1, 1]]


def test_depth_planes_ignore_position_and_distance():
    inputs = CompactInputs(CompactArchitecture(32, is_16_bit=True)).eval()
    expected, _ = inputs(convert_to_frames(draw_body()))
    planes, _ = inputs(convert_to_frames(draw_body(left=16, level=220)))
    # The boxes differ by a fraction of a pixel, which shows at the outline.
    assert (planes - expected).abs().mean() < 0.002
    reversed_planes, _ = inputs(convert_to_frames(draw_body()[::-1].copy()))
    assert (reversed_planes - expected).abs().mean() > 0.01


def test_outline_of_flat_body_does_not_look_nearer():
    levels = np.where(draw_body() > 0, 200, 0).astype(np.uint8)
    inputs = CompactInputs(CompactArchitecture(32, is_16_bit=True)).eval()
    planes, _ = inputs(convert_to_frames(levels))
    gray = planes[0, :, :3].sum(1)
    assert gray.max() == pytest.approx(1, abs=1e-4) and gray.min() == 0


def test_color_planes_of_still_clip_match_opencv_resizing():
    image = np.random.default_rng(0).integers(256, size=(SIZE, SIZE, 3)).astype(np.uint8)
    frames = torch.from_numpy(np.stack([image] * 4))[None]
    planes, _ = CompactInputs(CompactArchitecture(32)).eval()(frames)
    resized = cv2.resize(image.astype(np.float32), (32, 32))
    expected = (resized - resized.mean()) / (resized.std() + 8) / 3
    assert planes[0, 1, :3].permute(1, 2, 0).numpy() == pytest.approx(expected, abs=1e-4)
    assert planes[:, :, 3:].abs().max() < 1e-4


@pytest.mark.parametrize(
    ("frame_count", "size", "dtype"),
    [(1, 8, None), (5, 50, torch.bfloat16), (2, 33, torch.float16), (3, 256, None)],
)
def test_gradients_reach_every_parameter(frame_count, size, dtype):
    backbone = build_backbone(frame_count, size)
    frames = torch.randint(256, (4, frame_count, size, size, 3), dtype=torch.uint8)
    frames[3] = 0
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        features = backbone(frames, torch.tensor([True, True, True, False]))
    (features * torch.randn(features.shape)).sum().backward()
    for name, parameter in backbone.named_parameters():
        assert parameter.grad.isfinite().all() and parameter.grad.any(), name


def test_encoder_type_brings_settings_of_its_recipe(tmp_path):
    expected = get_camera_settings(load_arguments("compact"))
    assert get_camera_settings(load_arguments("laptop")) == expected
    assert get_camera_settings(load_arguments("laptop-clip", "encoder.type=compact")) == expected
    settings = load_arguments("laptop-clip", "sensors.ir.encoder.type=compact")
    assert get_camera_settings(settings.get_sensor_settings("ir")) == expected
    assert settings.get_sensor_settings("rgb").encoder.tuning == "frozen"
    (tmp_path / "settings.yaml").write_text(json.dumps(settings.to_tree()))
    assert load_arguments(str(tmp_path / "settings.yaml")).to_tree() == settings.to_tree()


@pytest.mark.parametrize("prefix", ["", "sensors.ir."])
@pytest.mark.parametrize("encoder_type", ["uniformerv2", "x3d"])
def test_another_encoder_in_laptop_gets_settings_of_laptop_clip(prefix, encoder_type):
    arguments = f"{prefix}encoder.type={encoder_type}", "clip.size=160", "epochs=3"
    settings = load_arguments("laptop", *arguments).get_sensor_settings("ir")
    expected = load_arguments("laptop-clip", *arguments).get_sensor_settings("ir")
    assert get_camera_settings(settings) == get_camera_settings(expected)


@pytest.mark.parametrize(
    "setting",
    ["weights=clip", "tuning=frozen", "tuning=adapters", "changed_tokens=0.25", "global_blocks=2"],
)
def test_settings_of_clip_backbone_point_to_laptop_clip(setting):
    with pytest.raises(UserError, match=f"{setting.partition('=')[0]}.*laptop-clip"):
        load_arguments("laptop", f"encoder.{setting}")


def test_run_learns_color_and_depth_and_exports(demo_manifest, tiny_clip, tmp_path):
    result = run_cli(
        *("continual", "laptop", f"manifest={demo_manifest}", f"output={tmp_path}/run"),
        *(f"text.weights={tiny_clip}", "text.prefix=", "modalities=[rgb,depth]"),
        *("clip.size=32", "clip.frames=6", "epochs=25", "train.batch_size=12"),
        "sensors.depth.encoder.start_from=rgb",
    )
    assert "train depth, prompted by rgb" in get_executed_steps(result)
    sensors = read_metadata(f"{tmp_path}/run/model").sensors
    assert [sensor.encoder.architecture.is_16_bit for sensor in sensors] == [False, True]
    result = run_cli("evaluate", tmp_path / "run/model", demo_manifest, "--split=train", "--json")
    metrics = json.loads(result.stdout)
    assert metrics["rgb"]["top1"] > 80 and metrics["depth"]["top1"] > 80
    # The command fails if ONNX Runtime's scores differ from PyTorch's.
    result = run_cli("export", tmp_path / "run/model", "--out", tmp_path / "onnx")
    assert result.returncode == 0, result.stderr
