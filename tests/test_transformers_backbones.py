"""``encoder.type=transformers``, against the library's own models."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import randomize, run_cli
from torch.nn import functional as F
from transformers_models import FRAMES, MODELS, PIXEL_MEAN, PIXEL_STD, SIZE, save_model

from cm2ray import Recognizer
from cm2ray.config import load_settings
from cm2ray.errors import UserError
from cm2ray.networks.plugin_settings import AdapterSettings
from cm2ray.networks.sensor import VideoBackbone
from cm2ray.networks.settings import EncoderSettings, EncoderSpec
from cm2ray.networks.transformers_loading import load_transformers_backbone

CONVNETS = ("convnext", "resnet")
TRANSFORMERS = [name for name in MODELS if name not in CONVNETS]
# Both sides run the same float32 operations, apart from the order of the normalization's.
TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def saved_models(tmp_path_factory):
    directories = {name: tmp_path_factory.mktemp(name) for name in MODELS}
    return {name: (path, save_model(name, path)) for name, path in directories.items()}


def build_backbone(weights, size=SIZE, frames=FRAMES, adapters=None):
    tuning = "adapters" if adapters else "full"
    settings = EncoderSettings("transformers", str(weights), tuning=tuning)
    architecture, state_dict, _ = load_transformers_backbone(settings, size, frames)
    return VideoBackbone(
        EncoderSpec(architecture, frames, None, True, adapters=adapters), state_dict
    )


def generate_frames(size=SIZE):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (2, FRAMES, size, size, 3), dtype=torch.uint8, generator=generator)


def compute_expected_features(model_type, model, clips_BTCHW):
    """The pooled feature, and the maps of tokens as ``(B * T, C, H, W)``."""
    clip_count = len(clips_BTCHW)
    images = clips_BTCHW.flatten(0, 1)
    if model_type in CONVNETS:
        output = model.base_model(images)
        pooled = output.pooler_output.flatten(1)
        return pooled.unflatten(0, (clip_count, -1)).mean(1), output.last_hidden_state
    map_size = images.shape[-1] // getattr(model.config, "vision_config", model.config).patch_size
    if model_type in ("videomae", "vjepa2"):
        tokens = model.base_model(clips_BTCHW).last_hidden_state
        maps = tokens.reshape(-1, map_size, map_size, tokens.shape[-1])
        return tokens.mean(1), maps.movedim(-1, 1)
    if model_type.startswith("dino"):
        output = model(images)
    else:
        tower = model.vit if model_type == "vit" else model.vision_model
        output = tower(images, interpolate_pos_encoding=True)
    special_count = (model_type != "siglip") + getattr(model.config, "num_register_tokens", 0)
    patches = output.last_hidden_state[:, special_count:]
    pooled = patches.mean(1) if model_type == "vit" else output.pooler_output
    maps = patches.unflatten(1, (map_size, map_size)).movedim(-1, 1)
    return pooled.unflatten(0, (clip_count, -1)).mean(1), maps


@torch.no_grad()
def assert_same_features(backbone, frames, model_type, model, clips_BTCHW):
    pooled, maps = compute_expected_features(model_type, model, clips_BTCHW)
    grids = F.adaptive_avg_pool2d(maps, 3).movedim(1, -1).flatten(1).unflatten(0, (len(frames), -1))
    motion = grids - grids.mean(1, keepdim=True)
    expected = torch.cat([pooled, motion.flatten(1)], 1)
    assert expected.shape[1] == backbone.spec.backbone_width
    torch.testing.assert_close(backbone.eval()(frames), expected, atol=TOLERANCE, rtol=TOLERANCE)


def normalize_frames(frames):
    return ((frames / 255 - torch.tensor(PIXEL_MEAN)) / torch.tensor(PIXEL_STD)).movedim(-1, 2)


@pytest.mark.parametrize(
    ("model_type", "size"),
    [(name, SIZE) for name in MODELS] + [(name, 24) for name in ("dinov2", "vit", "clip", "xclip")],
)
def test_features_equal_those_of_transformers(saved_models, model_type, size):
    directory, model = saved_models[model_type]
    frames = generate_frames(size)
    backbone = build_backbone(directory, size)
    assert_same_features(backbone, frames, model_type, model, normalize_frames(frames))


def test_vjepa2_positions_follow_a_smaller_size(saved_models):
    directory, model = saved_models["vjepa2"]
    resized_model = type(model).from_pretrained(directory, crop_size=24)
    frames = generate_frames(24)
    backbone = build_backbone(directory, 24)
    assert_same_features(backbone, frames, "vjepa2", resized_model, normalize_frames(frames))


def test_hub_model_gives_the_features_of_its_processor_and_model():
    from transformers import AutoImageProcessor, AutoModel

    name = "facebook/dinov2-small"
    frames = generate_frames(56)
    processor = AutoImageProcessor.from_pretrained(name, do_resize=False, do_center_crop=False)
    images = processor(list(frames.flatten(0, 1).numpy()), return_tensors="pt").pixel_values
    clips = images.unflatten(0, frames.shape[:2])
    backbone = build_backbone(f"hf://{name}", 56)
    assert_same_features(backbone, frames, "dinov2", AutoModel.from_pretrained(name), clips)


def compute_gradients(backbone):
    backbone.zero_grad()
    torch.manual_seed(0)
    backbone.train()(generate_frames()).sin().sum().backward()
    return {name: p.grad for name, p in backbone.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("model_type", MODELS)
def test_full_tuning_uses_every_trainable_parameter_and_changes_no_buffer(saved_models, model_type):
    backbone = build_backbone(saved_models[model_type][0])
    buffers = {name: buffer.clone() for name, buffer in backbone.named_buffers()}
    assert [name for name, value in compute_gradients(backbone).items() if value is None] == []
    torch.testing.assert_close(dict(backbone.named_buffers()), buffers)


@pytest.mark.parametrize("model_type", TRANSFORMERS)
def test_adapters_start_as_identity_and_all_train_with_checkpointing(saved_models, model_type):
    directory, _ = saved_models[model_type]
    adapted = build_backbone(directory, adapters=AdapterSettings()).eval()
    frames = generate_frames()
    torch.testing.assert_close(adapted(frames), build_backbone(directory).eval()(frames))
    randomize(adapted.adapters)
    gradients = compute_gradients(adapted)
    assert len(adapted.adapters) == 2
    assert all(name.startswith("adapters.") for name in gradients)
    assert all(gradient.any() for gradient in gradients.values())
    adapted.backbone.activation_checkpointing = True
    torch.testing.assert_close(compute_gradients(adapted), gradients)


def load_clip_format(weights, overrides=(), sensor="rgb"):
    changes = dict(overrides)
    if weights:
        changes |= {"encoder.type": "transformers", "encoder.weights": str(weights)}
    clip = load_settings("demo", changes).get_sensor_settings(sensor).clip
    return clip.frames, clip.size


def test_clip_format_comes_from_the_backbone_unless_it_is_set(saved_models, tmp_path):
    xclip = saved_models["xclip"][0]
    shutil.copytree(saved_models["dinov2"][0], tmp_path, dirs_exist_ok=True)
    preprocessor = {"size": {"shortest_edge": 64}, "crop_size": {"height": 56, "width": 56}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    assert load_clip_format(tmp_path) == (8, 56)
    assert load_clip_format(xclip) == (FRAMES, SIZE)
    assert load_clip_format(xclip, {"clip.size": 24}) == (FRAMES, 24)
    one_sensor = {"sensors.ir.encoder": {"type": "transformers", "weights": str(tmp_path)}}
    assert load_clip_format(None, one_sensor, "ir") == (6, 56)
    assert load_clip_format(None, one_sensor, "rgb") == (6, 32)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("dinov2", {"size": 30}, "multiple of the patch size 8, such as 32"),
        ("videomae", {"size": 24}, "clip.size is 24; expected 32"),
        ("xclip", {"frames": 6}, "clip.frames is 6; expected 4"),
        ("vjepa2", {"frames": 3}, "expected a multiple of 2"),
        ("resnet", {"adapters": AdapterSettings()}, "no transformer layers for adapters"),
    ],
)
def test_unsuitable_settings_are_rejected(saved_models, model_type, options, message):
    with pytest.raises(UserError, match=message):
        build_backbone(saved_models[model_type][0], **options)


def copy_with_config(source, target, changes):
    shutil.copytree(source, target)
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | changes))
    return target


def build_arguments(weights, manifest, output):
    encoder = ["encoder.type=transformers", f"encoder.weights={weights}"]
    return ["continual", "demo", *encoder, f"manifest={manifest}", f"output={output}"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "model_type bert; expected one of clip, convnext, dinov2"),
        ({"hidden_size": 16}, "has shape [1, 1, 32], not [1, 1, 16]"),
        ({"num_hidden_layers": 3}, "missing: encoder.layer.2"),
        (
            {"num_hidden_layers": 1, "out_features": None, "out_indices": None},
            "unexpected: encoder.layer.1",
        ),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_channels": 1}, "num_channels 1; expected 3"),
    ],
)
def test_unfit_weights_are_rejected_before_a_runtime_exists(
    saved_models, demo_manifest, tmp_path, cli, monkeypatch, changes, message
):
    weights = copy_with_config(saved_models["dinov2"][0], tmp_path / "weights", changes)
    monkeypatch.delattr("cm2ray.pipeline.runtimes.create_runtime")
    status, _, error = cli(*build_arguments(weights, demo_manifest, tmp_path / "run"))
    assert status == 2
    assert message in " ".join(error.split())


def test_code_that_a_model_names_does_not_run(saved_models, tmp_path):
    changes = {"auto_map": {"AutoModel": "custom.Model"}, "attn_implementation": "owner/kernel"}
    weights = copy_with_config(saved_models["dinov2"][0], tmp_path / "weights", changes)
    (weights / "custom.py").write_text("raise SystemExit")
    torch.save(load_file(weights / "model.safetensors"), weights / "pytorch_model.bin")
    (weights / "model.safetensors").unlink()
    frames = generate_frames()
    backbone = build_backbone(weights)
    assert_same_features(
        backbone, frames, "dinov2", saved_models["dinov2"][1], normalize_frames(frames)
    )
    assert "auto_map" not in backbone.spec.architecture.config


def test_trained_model_predicts_and_exports_without_its_pretrained_files(
    saved_models, demo_manifest, tiny_clip, tmp_path, monkeypatch
):
    weights = shutil.copytree(saved_models["dinov2"][0], tmp_path / "weights")
    arguments = build_arguments(weights, demo_manifest, tmp_path / "run")
    overrides = ["modalities=[rgb]", f"text.weights={tiny_clip}", "epochs=2", "clip.size=40"]
    result = run_cli(*arguments, *overrides, "encoder.tuning=adapters")
    assert result.returncode == 0, result.stderr
    shutil.rmtree(weights)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    frames = generate_frames(48)[0].numpy()
    prediction = Recognizer.load(tmp_path / "run/model").predict(rgb=frames)
    assert np.isclose(sum(prediction.probabilities.values()), 1)
    result = run_cli("export", tmp_path / "run/model", "--out", tmp_path / "export")
    assert result.returncode == 0, result.stderr
    assert "ONNX Runtime is within" in result.stdout
