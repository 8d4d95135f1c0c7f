import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import randomize
from torch.nn import functional as F

from cm2ray.networks.blocks import apply_to_patch_volume
from cm2ray.networks.readouts import MotionReadout
from cm2ray.networks.sensor import VideoBackbone
from cm2ray.networks.settings import Architecture, EncoderSpec
from cm2ray.networks.tokens import choose_patch_fraction, select_changed_patches
from cm2ray.networks.uniformer import UniFormerV2


def build_model(local_units):
    architecture = Architecture(
        32, 4, 4, 8, 32, global_blocks=2, local_units=local_units, local_width=21
    )
    return randomize(UniFormerV2(architecture)).double().eval()


def compute_reference_output(model, clip, kept):
    """One clip, frame by frame, with torch's attention and one dictionary of tokens per frame."""
    width = model.architecture.width
    grid = F.conv2d(clip.permute(0, 3, 1, 2), model.conv1.weight[:, :, 0], stride=8).flatten(2).mT
    frames = []
    for time, patches in enumerate(grid):
        tokens = torch.cat([model.class_embedding[None], patches]) + model.positional_embedding
        indices = range(17) if time == 0 else [0, *(1 + index for index in kept[time - 1])]
        frames.append({position: model.ln_pre(tokens[position]) for position in indices})

    def build_dense_tokens():
        return torch.stack([torch.stack([(frames[0] | f)[p] for p in range(17)]) for f in frames])

    def add_to_tokens(change):
        for time, frame in enumerate(frames):
            frames[time] = {
                position: token + change(time, position) for position, token in frame.items()
            }

    def apply_attention(weights, query, keys):
        attention = torch.nn.MultiheadAttention(width, 4, dtype=torch.float64)
        attention.load_state_dict(weights.state_dict())
        return attention(query, keys, keys)[0]

    def apply_mlp(block, token):
        hidden = block.mlp.c_fc(block.ln_2(token))
        return block.mlp.c_proj(hidden * torch.sigmoid(1.702 * hidden))

    def apply_local_unit(unit):
        if unit:
            change = unit(build_dense_tokens()[None])[0]
            add_to_tokens(lambda time, position: change[time, position])

    def apply_local_block(block):
        apply_local_unit(block.lmhra1)
        attended = [
            apply_attention(block.attn, frame, frame) for frame in block.ln_1(build_dense_tokens())
        ]
        add_to_tokens(lambda time, position: attended[time][position])
        apply_local_unit(block.lmhra2)
        add_to_tokens(lambda time, position: apply_mlp(block, frames[time][position]))

    query = model.temporal_cls_token[0]
    for index, block in enumerate(model.resblocks):
        apply_local_block(block)
        if index == 2:
            mean_patches = build_dense_tokens()[:, 1:].mean(1)
        if index >= 2:
            dense = build_dense_tokens()
            global_block = model.dec[index - 2]
            dense = dense + apply_to_patch_volume(model.dpe[index - 2], dense[None])[0]
            query = query + apply_attention(
                global_block.attn, global_block.ln_1(query), global_block.ln_3(dense.flatten(0, 1))
            )
            query = query + apply_mlp(global_block, query)
    class_tokens = build_dense_tokens()[:, 0]
    mean_weight = model.balance.sigmoid()
    feature = model.norm((1 - mean_weight) * query[0] + mean_weight * class_tokens.mean(0))
    return feature, torch.cat([class_tokens, mean_patches], 1)


def generate_frames(seed, levels=256):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(levels, (2, 4, 32, 32, 3), dtype=torch.uint8, generator=generator)


@pytest.mark.parametrize("local_units", [0, 2])
def test_uniformer_matches_dense_output_when_all_patches_are_kept(local_units):
    model = build_model(local_units)
    frames = generate_frames(0)
    clips = frames.double() / 255
    torch.testing.assert_close(
        model(clips, kept_BTK=select_changed_patches(frames, 8, 16)), model(clips)
    )


@pytest.mark.parametrize("local_units", [0, 2])
def test_uniformer_matches_reference_loops_with_quarter_of_patches(local_units):
    model = build_model(local_units)
    frames = generate_frames(1)
    clips = frames.double() / 255
    kept = select_changed_patches(frames, 8, 4)
    features, tokens = model(clips, kept_BTK=kept)
    for index in range(2):
        expected = compute_reference_output(model, clips[index], kept[index].tolist())
        torch.testing.assert_close((features[index], tokens[index]), expected)
    assert not torch.allclose(features, model(clips)[0], atol=1e-3)


@given(seed=st.integers(0, 1000), levels=st.sampled_from([1, 2, 256]), count=st.integers(1, 16))
def test_select_changed_patches_ranks_by_change_and_breaks_ties_by_lower_index(seed, levels, count):
    frames = generate_frames(seed, levels)
    frames[:, :, 16:] = 0
    pixels = frames[1].numpy().astype(int)
    for time in range(1, 4):
        difference = np.abs(pixels[time] - pixels[0])
        sums = [
            difference[y : y + 8, x : x + 8].sum() for y in range(0, 32, 8) for x in range(0, 32, 8)
        ]
        expected = sorted(range(16), key=lambda index: (-sums[index], index))[:count]
        assert select_changed_patches(frames, 8, count)[1, time - 1].tolist() == expected


def test_patch_fraction_is_below_one_only_for_fixed_camera():
    scene = torch.randint(200, (64, 96, 3), dtype=torch.uint8)
    panning = torch.stack([scene[:, shift : shift + 64] for shift in range(0, 16, 4)])
    fixed = scene[:, :64] + torch.randint(4, (4, 64, 64, 3), dtype=torch.uint8)
    busy = fixed.clone()
    fixed[1:, 8:24, 8:24] = 255
    busy[1:, :24] = 255
    assert choose_patch_fraction([fixed], 8) == (0.25, 1.0)
    assert choose_patch_fraction([busy], 8) == (0.5, 1.0)
    assert choose_patch_fraction([panning], 8)[0] == 1.0


def test_motion_readout_detects_reversed_frames_when_pooled_feature_is_equal():
    architecture = Architecture(32, 2, 4, 8, 32, global_blocks=0)
    spec = EncoderSpec(architecture, 4, None, motion_readout=True)
    backbone = VideoBackbone(spec, UniFormerV2(architecture).state_dict()).eval()
    frames = generate_frames(2)
    with torch.no_grad():
        forwards, backwards = backbone(frames), backbone(frames.flip(1))
    torch.testing.assert_close(forwards[:, :32], backwards[:, :32])

    readout = MotionReadout(spec, dropout=0)
    readout.fit_standardization(forwards)
    standardized = (forwards - readout.mean) / readout.std
    assert standardized[:, :32].mean(0).abs().max() < 1e-3
    assert standardized[:, 32:].square().mean().item() == pytest.approx(1, abs=0.01)
    one, other = (readout(*readout.standardize_features(clip)) for clip in (forwards, backwards))
    assert (one - other).abs().mean() > 0.1
