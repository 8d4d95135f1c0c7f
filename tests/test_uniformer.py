import json
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import randomize

from cm2ray.errors import UserError
from cm2ray.networks import pretrained, pretrained_tensors
from cm2ray.networks.convert import build_initial_state_dict
from cm2ray.networks.network_selection import select_network
from cm2ray.networks.settings import Architecture, EncoderSettings, Regularization
from cm2ray.networks.uniformer import UniFormerV2
from cm2ray.networks.uniformer_weights import UNIFORMER_ANCHOR_KEYS

SMALL = Architecture(32, 3, 4, 8, 32, global_blocks=2, local_units=2, local_width=21)


def convert_checkpoint(tensors, settings, size):
    network = select_network(tensors, UNIFORMER_ANCHOR_KEYS)
    return build_initial_state_dict(network.tensors, settings, size)


def convert_to_official_keys(state):
    def rename_key(key):
        key = key.replace("norm.", "proj.0.") if key.startswith("norm.") else key
        outer = key.startswith(("conv1", "class_embedding", "positional_embedding", "ln_pre"))
        return f"backbone.{key}" if outer else f"backbone.transformer.{key}"

    return {rename_key(key): value for key, value in state.items()}


@pytest.mark.parametrize("name", ["golden_plain", "golden_lmhra_down"])
@pytest.mark.parametrize("layout", ["official", "mmaction2"])
def test_uniformer_matches_official_output(real_data, name, layout):
    path = real_data / "parity" / f"{name}.safetensors"
    golden = load_file(path)
    with safe_open(path, "pt") as file:
        config = json.loads(file.metadata()["config"])
    weights = {key: value for key, value in golden.items() if key.startswith("backbone.")}
    if layout == "mmaction2":
        weights = {
            key.replace("proj.0.", "norm.").replace(
                "backbone.transformer.proj.2", "cls_head.fc_cls"
            ): value
            for key, value in weights.items()
        }
    architecture, state = convert_checkpoint(weights, EncoderSettings(heads=4), size=32)
    assert architecture.global_blocks == config["n_layers"]
    model = UniFormerV2(architecture).eval()
    model.load_state_dict(state)
    feature, _ = model(golden["input"].permute(0, 2, 3, 4, 1))
    # Float32 rounding over four blocks; the likely mistakes each move it by over 1e-2.
    torch.testing.assert_close(feature, golden["feature"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "num_parameters", "expected"),
    [
        ("official_b16_f8_k710", 114_244_608, {}),
        ("mmaction2_b16_f8_k710", 114_244_608, {}),
        ("official_b16_f8_lmhra", 133_235_712, {"local_units": 2}),
        (
            "official_b16_f16_ssv2",
            162_859_008,
            {"local_units": 2, "downsample": True, "global_blocks": 8},
        ),
    ],
)
def test_uniformer_conversion_uses_every_pretrained_key(real_data, name, num_parameters, expected):
    shapes = json.loads((real_data / "parity" / f"keys_{name}.json").read_text())
    with torch.device("meta"):
        weights = {key: torch.empty(shape) for key, shape in shapes.items()}
        architecture, state = convert_checkpoint(weights, EncoderSettings(), size=224)
        model = UniFormerV2(architecture)
    assert architecture == replace(Architecture(), **expected)
    assert len(state) == len(weights) - 2  # All but the classifier.
    assert sum(parameter.numel() for parameter in model.parameters()) == num_parameters


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("backbone.transformer.proj.0.weight"), "missing: norm.weight"),
        (lambda w: w.pop("backbone.transformer.temporal_cls_token"), "missing: temporal_cls"),
        (lambda w: w.update({"backbone.stray": torch.zeros(1)}), "unexpected: stray"),
        (
            lambda w: w.update({"backbone.ln_pre.bias": torch.zeros(5)}),
            r"ln_pre.bias has shape \[5\]",
        ),
    ],
)
def test_uniformer_conversion_rejects_mismatched_checkpoint(change, message):
    weights = convert_to_official_keys(UniFormerV2(SMALL).state_dict())
    change(weights)
    with pytest.raises(UserError, match=message):
        convert_checkpoint(weights, EncoderSettings(), size=32)


@pytest.mark.parametrize("size", [32, 48])
@pytest.mark.parametrize("extras", [{}, {"local_units": 2}, {"downsample": True}])
def test_uniformer_matches_clip_on_each_frame_when_initialized_from_clip(tmp_path, size, extras):
    from transformers import CLIPVisionConfig, CLIPVisionModel

    config = CLIPVisionConfig(
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=1,
        image_size=32,
        patch_size=8,
    )
    clip = randomize(CLIPVisionModel(config)).eval()
    clip_state = {
        key.removeprefix("vision_model."): value for key, value in clip.state_dict().items()
    }
    weights = {
        "conv1.weight": clip_state["embeddings.patch_embedding.weight"],
        "class_embedding": clip_state["embeddings.class_embedding"],
        "positional_embedding": clip_state["embeddings.position_embedding.weight"],
        "proj": torch.zeros(64, 8),
    }
    names = {"ln_1": "layer_norm1", "ln_2": "layer_norm2", "attn.out_proj": "self_attn.out_proj"}
    names |= {"mlp.c_fc": "mlp.fc1", "mlp.c_proj": "mlp.fc2"}
    for kind in ("weight", "bias"):
        weights[f"ln_pre.{kind}"] = clip_state[f"pre_layrnorm.{kind}"]
        for index in range(2):
            old = f"encoder.layers.{index}"
            new = f"transformer.resblocks.{index}"
            weights |= {
                f"{new}.{a}.{kind}": clip_state[f"{old}.{b}.{kind}"] for a, b in names.items()
            }
            parts = [clip_state[f"{old}.self_attn.{letter}_proj.{kind}"] for letter in "qkv"]
            weights[f"{new}.attn.in_proj_{kind}"] = torch.cat(parts)
    save_file({f"visual.{k}": v for k, v in weights.items()}, tmp_path / pretrained.CLIP_WEIGHTS)

    tensors = pretrained_tensors.read_tensors(pretrained.locate_weights(str(tmp_path)))
    architecture, state = convert_checkpoint(tensors, EncoderSettings(**extras), size)
    model = UniFormerV2(architecture).eval()
    model.load_state_dict(state)
    frames = torch.randn(4, size, size, 3, generator=torch.Generator().manual_seed(0))
    feature, frame_tokens = model(frames[None])

    used_frames = frames[::2] if architecture.downsample else frames
    expected = clip(
        used_frames.permute(0, 3, 1, 2), interpolate_pos_encoding=True
    ).last_hidden_state[:, 0]
    torch.testing.assert_close(frame_tokens[0, :, :64], expected, atol=1e-4, rtol=1e-4)
    halved = torch.nn.functional.layer_norm(expected.mean(0) / 2, (64,))
    torch.testing.assert_close(feature[0], halved, atol=1e-4, rtol=1e-4)


def test_every_weight_gets_same_gradient_with_activation_checkpointing():
    model = randomize(UniFormerV2(SMALL, Regularization(local_path=0.2, global_path=0.2))).train()
    clips = torch.randn(6, 4, 32, 32, 3)
    buffers = [buffer.clone() for buffer in model.buffers()]
    gradients = []
    for activation_checkpointing in (False, True):
        model.activation_checkpointing = activation_checkpointing
        torch.manual_seed(0)
        loss = (model(clips)[0] * torch.randn(6, 32)).sum()
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    assert all(gradient.abs().max() > 0 for gradient in gradients[0])
    torch.testing.assert_close(*gradients)
    # BatchNorm's statistics stay as they are in training.
    torch.testing.assert_close(list(model.buffers()), buffers, atol=0, rtol=0)
