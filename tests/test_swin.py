import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import randomize
from torchvision.models.video import SwinTransformer3d

from cm2ray.errors import UserError
from cm2ray.networks import pretrained, pretrained_tensors
from cm2ray.networks.network_selection import select_network
from cm2ray.networks.plugin_settings import BackboneSettings, SwinArchitecture
from cm2ray.networks.swin import VideoSwin
from cm2ray.networks.swin_weights import SWIN_ANCHOR_KEYS, build_initial_swin_state_dict


def convert_checkpoint(tensors, window=None):
    network = select_network(tensors, SWIN_ANCHOR_KEYS)
    return build_initial_swin_state_dict(network.tensors, BackboneSettings(window=window))


def load_swin(tensors, window=None):
    architecture, state = convert_checkpoint(tensors, window)
    model = VideoSwin(architecture).eval()
    model.load_state_dict(state)
    return model


@pytest.mark.parametrize("case", ["", "_short"])
def test_video_swin_matches_official_output(real_data, case):
    golden = load_file(real_data / "parity/video_swin_tiny_golden.safetensors")
    model = load_swin({k: v for k, v in golden.items() if k.startswith("backbone.")}, (4, 3, 3))
    tokens = model(golden[f"input{case}"].movedim(1, -1))
    torch.testing.assert_close(tokens.movedim(-1, 1), golden[f"feature{case}"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "final_norm", "frames"),
    [
        ("kinetics400", "norm", 8),
        ("kinetics400", "norm3", 8),
        ("ssv2", "norm", 16),
        ("torchvision_swin3d_b", "norm", 8),
    ],
)
def test_swin_conversion_uses_every_key_of_pretrained_layouts(real_data, name, final_norm, frames):
    layouts = json.loads((real_data / "parity/video_swin_b_manifest.json").read_text())
    tensors = {
        key.replace("backbone.norm.", f"backbone.{final_norm}."): torch.empty(shape, device="meta")
        for key, shape in layouts[name]["keys"].items()
    }
    architecture, state = convert_checkpoint(tensors)
    assert architecture == SwinArchitecture(window=(frames, 7, 7))
    official = layouts["ssv2" if frames == 16 else "kinetics400"]
    assert sum(value.numel() for value in state.values()) == official["backbone_parameters"]

    del tensors[next(key for key in tensors if key.endswith("norm2.bias"))]
    with pytest.raises(UserError, match=r"missing: layers\.0\.blocks\.0\.norm2\.bias"):
        convert_checkpoint(tensors)


@settings(max_examples=15)
@given(
    size=st.tuples(st.integers(1, 20), st.integers(4, 45), st.integers(4, 45)),
    window=st.sampled_from([(4, 3, 3), (8, 2, 4)]),
)
def test_video_swin_matches_torchvision_at_any_size(size, window):
    torch.manual_seed(0)
    reference = SwinTransformer3d([2, 4, 4], 8, [2, 2, 3, 2], [1, 2, 4, 8], list(window))
    reference = randomize(reference).eval()
    clips = torch.randn(2, 3, *size)
    expected = reference.norm(reference.features(reference.patch_embed(clips)))
    actual = load_swin(reference.state_dict(), window)(clips.movedim(1, -1))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_inflated_swin_matches_2d_model_on_repeated_image():
    from transformers import SwinModel

    name = BackboneSettings().weights
    model = load_swin(
        pretrained_tensors.read_tensors(pretrained.locate_weights(name, pretrained.SAFETENSORS))
    )
    reference = SwinModel.from_pretrained(name.removeprefix("hf://"), use_safetensors=True)
    image = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    actual = model(image.movedim(1, -1)[:, None].expand(-1, 4, -1, -1, -1)).mean((1, 2, 3))
    torch.testing.assert_close(actual, reference(image).pooler_output, atol=1e-4, rtol=0)


def test_swin_conversion_rejects_other_weights_and_lists_their_keys():
    with pytest.raises(UserError, match=r"neither a Video Swin.*conv1\.weight"):
        build_initial_swin_state_dict({"conv1.weight": torch.zeros(1)}, BackboneSettings())
