from dataclasses import replace

import pytest
import torch
import toy
from support import randomize
from torch.nn import functional as F

from cm2ray.networks.adapted import AdaptedSwin, SideInput
from cm2ray.networks.cross import compute_performer_attention, draw_random_features
from cm2ray.networks.plugin_settings import (
    AdaptedSpec,
    AdapterSettings,
    PrefixSettings,
    SideSpec,
    SwinArchitecture,
)
from cm2ray.networks.plugins import Adapter
from cm2ray.networks.sensor import Sensor, VideoBackbone
from cm2ray.networks.settings import Architecture, EncoderSpec
from cm2ray.networks.swin import Prefixes, VideoSwin, WindowAttention
from cm2ray.networks.uniformer import UniFormerV2
from cm2ray.training.cm3t import AdaptStage


def generate_clips(count=3):
    generator = torch.Generator().manual_seed(1)
    frames = torch.randint(256, (count, 6, 40, 36, 3), generator=generator, dtype=torch.uint8)
    features = torch.randn(2, count, 4, 6, generator=generator)
    return frames, [SideInput(side, torch.ones(count, dtype=torch.bool)) for side in features]


def count_parameters(module, trainable=False):
    return sum(p.numel() for p in module.parameters() if p.requires_grad or not trainable)


def test_new_plugins_leave_backbone_output_unchanged():
    network = toy.build_adapted_swin(prefix=False).eval()
    frames, sides = generate_clips()
    plain = network.trunk(network.pixels(frames)).mean((1, 2, 3))
    assert torch.equal(network(frames, sides)[1], plain)


def test_every_plugin_parameter_gets_gradient_within_three_steps():
    network = toy.build_adapted_swin()
    frames, sides = generate_clips()
    optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], 1e-2)
    # Zero-initialized layers block the other layers' gradients until their first updates.
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(network(frames, sides)[0], torch.arange(3)).backward()
        optimizer.step()
    names_with_gradient = {
        name for name, p in network.named_parameters() if p.grad is not None and p.grad.any()
    }
    assert names_with_gradient == {
        name for name, _ in network.named_parameters() if "trunk" not in name
    }


def test_adapter_matches_per_head_equation():
    adapter = randomize(Adapter(12, 5, AdapterSettings(heads=3)))
    tokens = torch.randn(2, 7, 12)
    heads = [
        F.relu(part @ adapter.down[i] + adapter.down_bias.view(3, 5)[i]) @ adapter.up[i]
        for i, part in enumerate(tokens.chunk(3, -1))
    ]
    expected = adapter.scale * (torch.cat(heads, -1) + adapter.up_bias)
    torch.testing.assert_close(adapter(tokens), expected)


def test_prefix_attention_equals_gated_addition():
    torch.manual_seed(0)
    attention = WindowAttention(8, 1, (2, 2, 2), shifted=False).double()
    attention.relative_position_bias_table.data.zero_()
    tokens = torch.randn(1, 2, 2, 2, 8).double()
    prefix = torch.randn(3, 16).double()
    query, key, value = attention.qkv(tokens.view(8, 8)).chunk(3, -1)
    token_logits = query @ key.T / 8**0.5
    prefix_logits = query @ prefix[:, :8].T / 8**0.5 - 1.5
    gate = torch.sigmoid(
        prefix_logits.logsumexp(1, keepdim=True) - token_logits.logsumexp(1, keepdim=True)
    )
    mixed = (1 - gate) * (token_logits.softmax(1) @ value) + gate * (
        prefix_logits.softmax(1) @ prefix[:, 8:]
    )
    actual = attention(tokens, Prefixes(prefix, -1.5))
    torch.testing.assert_close(actual.view(8, 8), attention.proj(mixed))


def test_performer_converges_to_softmax_attention_over_valid_tokens():
    torch.manual_seed(0)
    query = 0.25 * torch.randn(1, 2, 1, 60, 32)
    key = 0.25 * torch.randn(2, 1, 60, 32)
    value = torch.randn(1, 2, 1, 60, 32)
    valid = torch.arange(60)[None] < 50
    exact = (query @ key[:, :, :50].mT / 32**0.5).softmax(-1) @ value[..., :50, :]
    errors = []
    for num_features in (32, 256, 4096):
        features = draw_random_features(num_features, 32)
        approximation = compute_performer_attention(query, key, value, valid, features)
        errors.append((approximation - exact).norm() / exact.norm())
    assert errors == sorted(errors, reverse=True) and errors[-1] < 0.02


def test_output_with_missing_side_modality_matches_model_without_it():
    both = randomize(toy.build_adapted_swin()).eval()
    frames, sides = generate_clips()
    first_only = toy.build_adapted_swin([toy.SIDE]).eval()
    first_only.load_state_dict(both.state_dict(), strict=False)
    masks = torch.tensor([[True, True, False], [True, False, False]])
    outputs = both(frames, [SideInput(s.features, m) for s, m in zip(sides, masks, strict=True)])[0]
    expected = [both(frames, sides), first_only(frames, sides[:1]), first_only(frames)]
    torch.testing.assert_close(outputs, torch.stack([e[0][n] for n, e in enumerate(expected)]))
    assert not torch.allclose(expected[0][0], expected[1][0], atol=1e-3)
    assert torch.equal(both(frames, [sides[0], None])[0], expected[1][0])


def test_performer_layers_learn_label_present_only_in_side_modality():
    network = toy.build_adapted_swin([replace(toy.SIDE, late_fusion=False, stages=(1,))], False, 4)
    assert all(layer.approximate for layer in network.sides[0].layers.values())
    network.video.adapters.requires_grad_(False)
    stage = AdaptStage(network, "single_label", [4])
    clip = torch.randint(256, (1, 4, 8, 8, 3))
    class_features = torch.randn(4, 4, 6)

    def generate_batch(size):
        labels = torch.randint(4, (size,))
        all_present = torch.ones(size, dtype=torch.bool)
        side = class_features[labels] + 0.3 * torch.randn(size, 4, 6)
        inputs = {"input": clip.expand(size, -1, -1, -1, -1), "side0": side}
        return inputs | {
            "input_present": all_present,
            "side0_present": all_present,
            "target": labels[:, None],
        }

    optimizer = torch.optim.AdamW([p for p in stage.parameters() if p.requires_grad], 5e-3)
    for _ in range(120):
        optimizer.zero_grad()
        stage(generate_batch(16)).backward()
        optimizer.step()
    assert stage.eval()(generate_batch(200))["score"].mean() > 90


@pytest.mark.parametrize(
    ("frames", "last_ratio", "outputs", "widths", "percentages"),
    [(16, 0.375, 397, (384, 512), (11.1, 18.5)), (8, 0.25, 5, (384, 384), (9.5, 16.8))],
)
def test_swin_b_trainable_percentages_match_docs(frames, last_ratio, outputs, widths, percentages):
    architecture = SwinArchitecture(window=(frames, 7, 7))
    ratios = (0.25, 0.25, 0.25, last_ratio)
    sides = [SideSpec(32, width, (1, 2, 3, 4), "performer", True) for width in widths]
    with torch.device("meta"):
        spec = AdaptedSpec(architecture, AdapterSettings(ratios), PrefixSettings(), outputs)
        network = AdaptedSwin(spec, sides, VideoSwin(architecture).state_dict())
    assert len(network.sides[0].layers) == 10
    layers = [(128 << stage, ratios[stage] * (128 << stage)) for stage, _ in architecture.layers]
    assert count_parameters(network.video.adapters) == sum(
        2 * (2 * c * r + 4 * r + c + 1) for c, r in layers
    )
    trained = count_parameters(network.video), count_parameters(network, trainable=True)
    assert (
        tuple(round(100 * n / count_parameters(network.trunk), 1) for n in trained) == percentages
    )


def test_adapters_train_and_reload_when_uniformer_is_frozen():
    torch.manual_seed(0)
    weights = randomize(UniFormerV2(toy.ARCHITECTURE)).state_dict()
    spec = replace(toy.SPEC, adapters=AdapterSettings())
    frames = torch.randint(256, (2, 3, 8, 8, 3))
    backbone = VideoBackbone(spec, weights).eval()
    assert torch.equal(backbone(frames), VideoBackbone(toy.SPEC, weights).eval()(frames))
    randomize(backbone.adapters)
    backbone(frames).square().sum().backward()
    names_with_gradient = {
        name for name, p in backbone.named_parameters() if p.grad is not None and p.grad.any()
    }
    assert names_with_gradient == {
        name for name, _ in backbone.adapters.named_parameters("adapters")
    }

    sensor = Sensor(spec, backbone).eval()
    reloaded = Sensor(spec, VideoBackbone(spec, weights)).eval()
    reloaded.load_head_weights(sensor.get_head_weights())
    assert torch.equal(reloaded(frames)[1], sensor(frames)[1])


def test_sensor_with_adapters_stores_under_15_percent_of_backbone_parameters():
    architecture = Architecture(global_blocks=0)
    with torch.device("meta"):
        spec = EncoderSpec(architecture, 8, 49, True, adapters=AdapterSettings())
        sensor = Sensor(spec, VideoBackbone(spec, UniFormerV2(architecture).state_dict()))
    num_head_parameters = sum(value.numel() for value in sensor.get_head_weights().values())
    assert 0.08 < num_head_parameters / count_parameters(sensor.trunk.backbone) < 0.15
