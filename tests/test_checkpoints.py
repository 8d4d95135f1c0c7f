import argparse
import collections
import json
import pathlib
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import randomize, run_cli, upload

from cm2ray.errors import UserError
from cm2ray.networks import pretrained, pretrained_tensors
from cm2ray.networks.clip_config import validate_clip_config
from cm2ray.networks.convert import build_initial_state_dict
from cm2ray.networks.extractors import AudioExtractor, ImageExtractor, SentenceExtractor
from cm2ray.networks.plugin_settings import BackboneSettings, SwinArchitecture
from cm2ray.networks.registry import BACKBONES
from cm2ray.networks.settings import EncoderSettings
from cm2ray.networks.swin import VideoSwin
from cm2ray.networks.swin_weights import SWIN_ANCHOR_KEYS, build_initial_swin_state_dict
from cm2ray.networks.text import encode_sentences
from cm2ray.networks.uniformer import UniFormerV2
from cm2ray.networks.uniformer_weights import UNIFORMER_ANCHOR_KEYS

STATE = {"stem.weight": torch.arange(6.0).view(2, 3).T, "blocks.0.bias": torch.ones(2).bfloat16()}
OTHER_STATE = {key: tensor + 1 for key, tensor in STATE.items()}
SWIN = SwinArchitecture(4, (1, 1, 1, 1), (1, 1, 1, 1), (2, 7, 7))


class AttributeDict(dict):
    pass


class History(list):
    def get_mean(self):
        raise AssertionError


def add_prefix(prefix, state=STATE):
    return {prefix + key: tensor for key, tensor in state.items()}


def save_and_read(path, content, **options):
    torch.save(content, path, **options)
    return pretrained_tensors.read_network(str(path), ["stem.weight"])


def assert_equal_states(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), atol=0, rtol=0)


def locate(path):
    return pretrained.locate_weights(str(path), pretrained.SAFETENSORS)


@pytest.mark.parametrize(
    "content",
    [
        STATE,
        {**STATE, "epoch": 3},
        {"model_state": add_prefix("module.backbone."), "optimizer": {"state": {0: STATE}}},
        {"state_dict": add_prefix("model._orig_mod.") | {"loss.weight": torch.ones(1)}},
        {"module": add_prefix("_orig_mod.module."), "param_shapes": [{"a": torch.Size([1])}]},
        {"model": {"state_dict": add_prefix("student.")}},
        {"ema": {"module": STATE}},
        {key.replace("0.", "0._orig_mod."): tensor for key, tensor in STATE.items()},
        AttributeDict(net={key: torch.nn.Parameter(tensor) for key, tensor in STATE.items()}),
    ],
)
@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]
)
def test_network_is_found_under_any_container_and_prefix(tmp_path, content, options):
    network = save_and_read(tmp_path / "a.ckpt", content, **options)
    assert_equal_states(network.tensors, STATE)
    assert not network.note


@pytest.mark.parametrize("is_zip", [True, False])
def test_trainer_objects_are_skipped_and_no_pickle_code_runs(tmp_path, is_zip):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    checkpoint = {
        "state_dict": STATE,
        "hyper_parameters": AttributeDict(root=pathlib.Path("a"), loss=torch.nn.Linear(1, 1)),
        "args": argparse.Namespace(dtype=torch.float16, device=torch.device("cpu"), ids={1}),
        "best": np.float64(0.5),
        "random_state": np.random.default_rng(0),
        "message_hub": [History([np.zeros(2)]), History().get_mean, collections.deque([1])],
        "callbacks": collections.defaultdict(list, {History: Payload()}),
    }
    if is_zip:
        checkpoint["seed"] = torch.zeros(2, dtype=torch.uint32)
    checkpoint["cycle"] = checkpoint
    network = save_and_read(tmp_path / "a", checkpoint, _use_new_zipfile_serialization=is_zip)
    assert_equal_states(network.tensors, STATE)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ({"ema": OTHER_STATE, "net": STATE}, "took net, not ema"),
        (
            {"ema_state_dict": add_prefix("module.", OTHER_STATE), "state_dict": STATE},
            "took state_dict, not ema_state_dict.module",
        ),
        (STATE | add_prefix("model_ema.", OTHER_STATE), "took the top level, not model_ema"),
    ],
)
def test_note_names_copy_that_was_taken_beside_ema(tmp_path, content, note):
    network = save_and_read(tmp_path / "a.pt", content)
    assert_equal_states(network.tensors, STATE)
    assert network.note == note


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"student": STATE, "teacher": OTHER_STATE}, r"several copies.*student, teacher"),
        ({"module": {"stem.weight": torch.zeros(0)}}, "zero_to_fp32"),
        (torch.nn.Linear(1, 1), r"save model\.state_dict"),
    ],
)
def test_unusable_checkpoint_raises_error_naming_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        save_and_read(tmp_path / "a.pt", content)


@pytest.mark.parametrize("fraction", [0, 0.1, 0.5, 0.99])
def test_truncated_checkpoint_is_named_as_corrupt(tmp_path, fraction):
    state = {"weight": torch.zeros(30_000)}
    torch.save(state, tmp_path / "a.pth")
    torch.save(state, tmp_path / "legacy.pth", _use_new_zipfile_serialization=False)
    save_file(state, tmp_path / "a.safetensors")
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
        with pytest.raises(UserError, match=f"{path} is corrupt"):
            pretrained_tensors.read_tensors(str(path))


@pytest.mark.parametrize("kind", [kind for kind in BACKBONES if BACKBONES[kind].anchor_keys])
def test_every_backbone_loads_from_wrapped_checkpoint(tmp_path, kind):
    sizes = (
        {"width": 8, "depth": 1, "heads": 1, "global_blocks": 1} if kind == "uniformerv2" else {}
    )
    settings = EncoderSettings(type=kind, **sizes)
    _, expected = build_initial_state_dict(None, settings, 32)
    torch.save({"module": add_prefix("module.backbone.", expected)}, tmp_path / "a.pt")
    network = pretrained_tensors.read_network(str(tmp_path / "a.pt"), BACKBONES[kind].anchor_keys)
    assert_equal_states(build_initial_state_dict(network.tensors, settings, 32)[1], expected)


def test_adapt_loads_wrapped_swin_and_reports_copy(tmp_path, demo_manifest):
    state = randomize(VideoSwin(SWIN)).state_dict()
    wrapped = add_prefix("module.backbone.", state) | {"n_averaged": torch.tensor(1)}
    torch.save({"state_dict": wrapped, "ema": VideoSwin(SWIN).state_dict()}, tmp_path / "a.pth")
    result = run_cli(
        *("adapt", "cm3t-laptop", f"manifest={demo_manifest}", f"output={tmp_path}/run"),
        *("modalities=[rgb]", "epochs=1", "clip.frames=2", "clip.size=32"),
        f"backbone.weights={tmp_path}/a.pth",
    )
    assert result.returncode == 0, result.stderr
    assert "took state_dict.module.backbone, not ema" in " ".join(result.stdout.split())
    assert_equal_states(load_file(next((tmp_path / "run/model").glob("trunk-*"))), state)


@torch.no_grad()
@pytest.mark.parametrize("model_class", ["SwinModel", "SwinForImageClassification"])
def test_swin_from_transformers_matches_its_output(tmp_path, model_class):
    config = transformers.SwinConfig(embed_dim=4, depths=[1] * 4, num_heads=[1] * 4)
    reference = randomize(getattr(transformers, model_class)(config)).eval()
    reference.save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
    torch.save(reference.state_dict(), tmp_path / "a.pth")
    image = torch.randn(1, 3, 224, 224)
    for name in ("sharded", "a.pth"):
        network = pretrained_tensors.read_network(locate(tmp_path / name), SWIN_ANCHOR_KEYS)
        architecture, state = build_initial_swin_state_dict(network.tensors, BackboneSettings())
        model = VideoSwin(architecture).eval()
        model.load_state_dict(state)
        actual = model(image.movedim(1, -1)[:, None].expand(-1, 2, -1, -1, -1)).mean((1, 2, 3))
        expected = reference.base_model(image).pooler_output
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    next((tmp_path / "sharded").glob("model-00002*")).unlink()
    with pytest.raises(UserError, match=r"model-00002.* is missing"):
        pretrained_tensors.read_tensors(locate(tmp_path / "sharded"))


@torch.no_grad()
@pytest.mark.parametrize("activation", ["quick_gelu", "gelu"])
def test_clip_from_transformers_matches_its_output(tmp_path, tiny_clip, activation):
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "hidden_act": activation}
    config = transformers.CLIPConfig(
        text_config=sizes | {"vocab_size": 97, "bos_token_id": 95, "eos_token_id": 96},
        vision_config=sizes | {"image_size": 32, "patch_size": 8},
    )
    reference = randomize(transformers.CLIPModel(config)).eval()
    reference.save_pretrained(tmp_path)
    shutil.copy(tiny_clip / "tokenizer.json", tmp_path)
    uri = pretrained.locate_weights(str(tmp_path))
    images = torch.randn(1, 3, 32, 32)
    expected = reference(torch.tensor([[95, ord("a") - 32, 96]]), images)
    torch.testing.assert_close(encode_sentences(["a"], uri).vectors, expected.text_embeds.clone())

    message = "activation gelu" if activation == "gelu" else r"Set encoder\.heads"
    with pytest.raises(UserError, match=message):
        validate_clip_config(uri, EncoderSettings())
    if activation == "quick_gelu":
        tensors = pretrained_tensors.read_network(uri, UNIFORMER_ANCHOR_KEYS).tensors
        architecture, state = build_initial_state_dict(tensors, EncoderSettings(heads=2), 32)
        model = UniFormerV2(architecture).eval()
        model.load_state_dict(state)
        frame_tokens = model(images.movedim(1, -1)[None])[1]
        class_token = expected.vision_model_output.last_hidden_state[:, 0]
        torch.testing.assert_close(frame_tokens[0, :, :16], class_token, atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_quick_gelu", [True, False])
def test_text_encoder_follows_open_clip_config(tmp_path, tiny_clip, is_quick_gelu):
    shutil.copytree(tiny_clip, tmp_path, dirs_exist_ok=True)
    config = {"model_cfg": {"quick_gelu": True} if is_quick_gelu else {}}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    configured, default = (
        encode_sentences(["wave"], pretrained.locate_weights(str(path))).vectors
        for path in (tmp_path, tiny_clip)
    )
    assert torch.equal(configured, default) == is_quick_gelu


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.model."])
def test_whisper_loads_named_file_and_rejects_missing_tensor(tmp_path, tiny_extractors, prefix):
    shutil.copytree(tiny_extractors / "audio", tmp_path, dirs_exist_ok=True)
    state = {key: tensor + 1 for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    path = tmp_path / "finetuned.safetensors"
    save_file(add_prefix(prefix, state), path)
    actual = AudioExtractor.fetch_weights(locate(path), 16_000).state
    assert torch.equal(actual["conv1.weight"], state["encoder.conv1.weight"])

    del state["encoder.conv2.bias"]
    state["encoder.conv1.bias"] = torch.zeros(1)
    save_file(add_prefix(prefix, state), path)
    with pytest.raises(UserError, match=r"conv1\.bias has shape \[1\].*\nmissing: conv2\.bias"):
        AudioExtractor.fetch_weights(locate(path), 16_000)


def test_text_side_loads_from_task_model_without_pooler(tmp_path, tiny_extractors, directory):
    source = tmp_path / "source"
    shutil.copytree(tiny_extractors / "text", source)
    (source / "model.safetensors").unlink()
    reference = transformers.BertForMaskedLM(transformers.BertConfig.from_pretrained(source))
    torch.save(add_prefix("module.", reference.state_dict()), source / "pytorch_model.bin")
    upload(source, f"{directory}/text")
    state = SentenceExtractor.fetch_weights(locate(f"{directory}/text")).state
    expected = reference.bert.state_dict()
    assert_equal_states({key: state[key] for key in expected}, expected)
    assert not state["pooler.dense.weight"].any()

    for path in source.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(UserError, match="tokenizer"):
        SentenceExtractor.fetch_weights(locate(source))


@torch.no_grad()
def test_resnet_from_transformers_matches_its_output(tmp_path):
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    )
    reference = transformers.ResNetForImageClassification(config).eval()
    reference.save_pretrained(tmp_path)
    description, state, _ = ImageExtractor.fetch_weights(locate(tmp_path))
    images = torch.randn(1, 3, 32, 32)
    actual = ImageExtractor(description, state).eval().model(images)
    torch.testing.assert_close(actual, reference.resnet(images).pooler_output.flatten(1))
