import os
import subprocess
import uuid
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from minio_server import Minio, isolate_environment
from support import (
    CLASSES,
    CM2NET_MODEL,
    find_free_port,
    randomize,
    run_cli,
    use_in_process_runtime,
)

pytest_plugins = ["sensor_fixtures"]

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

S3_PORT = find_free_port()

isolate_environment(f"127.0.0.1:{S3_PORT}")


@pytest.fixture(autouse=True)
def runtime_selection(request):
    """Only tests that are marked ``cluster`` run the pipeline on Ray.

    Fixtures with a wider scope are set up earlier, so they call ``use_in_process_runtime``.
    """
    is_cluster_test = request.node.get_closest_marker("cluster") is not None
    with nullcontext() if is_cluster_test else use_in_process_runtime():
        yield


@pytest.fixture(scope="session")
def real_data():
    """Clips and reference files that may not be shipped; CONTRIBUTING.md lists them."""
    if not (directory := os.environ.get("CM2RAY_TEST_DATA")):
        pytest.skip("CM2RAY_TEST_DATA is not set")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("s3"), f"127.0.0.1:{S3_PORT}") as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    import boto3

    name = f"test-{uuid.uuid4().hex[:12]}"
    boto3.client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(params=["disk", "s3"])
def directory(request, tmp_path):
    """An empty directory, once on disk and once on S3."""
    return str(tmp_path) if request.param == "disk" else f"{request.getfixturevalue('bucket')}/f"


@pytest.fixture(scope="session")
def demo_manifest(tmp_path_factory):
    """A few of the demo's clips. Copy them before changing any."""
    from cm2ray.data import demo

    return Path(
        demo.generate_dataset(
            str(tmp_path_factory.mktemp("demo")), {"train": 24, "val": 2, "test": 2}
        )
    )


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and returns its status, stdout and stderr."""
    from cm2ray.cli import main

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """A directory like CLIP's, with both towers small and random, and a tokenizer of letters."""
    import torch
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models, processors

    from cm2ray.networks.settings import Architecture
    from cm2ray.networks.uniformer import UniFormerV2

    directory = tmp_path_factory.mktemp("clip")
    names = [*map(chr, range(32, 127)), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|startoftext|> $A <|endoftext|>", special_tokens=[(names[n], n) for n in (95, 96)]
    )
    tokenizer.save(str(directory / "tokenizer.json"))

    torch.manual_seed(0)
    weights = {
        # The letters outweigh the rest, or labels of one length would get the same features.
        "token_embedding.weight": torch.cat([torch.randn(95, 32), torch.zeros(2, 32)]),
        "positional_embedding": 0.01 * torch.randn(77, 32),
        "text_projection": torch.randn(32, 32),
        "ln_final.weight": torch.ones(32),
        "ln_final.bias": torch.zeros(32),
    }
    tower = UniFormerV2(Architecture(32, 2, 1, 8, 32, global_blocks=0)).state_dict()
    for key, value in tower.items():
        if key.startswith("resblocks"):
            weights[f"transformer.{key}"] = value.clone()
            weights[f"visual.transformer.{key}"] = value
        elif not key.startswith("norm"):
            weights[f"visual.{key}"] = value.squeeze(2) if key == "conv1.weight" else value
    save_file(weights, directory / "open_clip_model.safetensors")
    return directory


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Random weights; the fused pair is left uncalibrated."""
    import torch

    from cm2ray.model.cm2net.metadata import CM2NetMetadata, SensorMetadata
    from cm2ray.model.serialization import write_model
    from cm2ray.model.weights import WeightStore
    from cm2ray.networks.sensor import Sensor
    from cm2ray.networks.settings import Architecture, EncoderSpec
    from cm2ray.networks.uniformer import UniFormerV2
    from cm2ray.signals.settings import ClipFormat

    root = tmp_path_factory.mktemp("model")
    architecture = Architecture(16, 2, 2, 8, 32, global_blocks=1)
    spec = EncoderSpec(architecture, 4, 4, True, 8)
    weights = WeightStore(str(root / "weights"))
    torch.manual_seed(0)
    backbone = weights.save_state_dict("trunk", randomize(UniFormerV2(architecture)).state_dict())
    sensors = [
        SensorMetadata(
            name=name,
            clip=ClipFormat(4, 32),
            value_range=value_range,
            encoder=spec,
            trunk=backbone,
            head=weights.save_state_dict("head", Sensor(spec).get_head_weights()),
        )
        for name, value_range in (("rgb", None), ("depth", (800, 2800)))
    ]
    metadata = CM2NetMetadata(
        classes=CLASSES,
        label_embeddings=weights.save_tensor("labels", torch.eye(8)[:3]),
        sensors=sensors,
        clip_seconds=1.3,
        temperatures={"rgb": 0.2, "depth": 0.5},
        windows={"temperatures": {"rgb": 0.3}, "thresholds": {"rgb": 0.4}},
        lineage=[{}],
    )
    write_model(metadata, weights.directory, str(root / "model"))
    return root / "model"


@pytest.fixture(scope="session")
def cm2net_export(tmp_path_factory):
    """The export of the released model of rgb and depth."""
    directory = tmp_path_factory.mktemp("export") / "onnx"
    result = run_cli("export", CM2NET_MODEL, "--out", directory)
    assert result.returncode == 0, result.stderr
    return directory


@pytest.fixture(scope="session")
def tiny_extractors(tmp_path_factory):
    """Directories like those of the three side networks, with random weights."""
    import torch
    import transformers
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models
    from torchvision.models import resnet18

    root = tmp_path_factory.mktemp("extractors")
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {
        f"{half}_{key}": size for key, size in sizes.items() for half in ("encoder", "decoder")
    }
    config = transformers.WhisperConfig(d_model=16, init_std=0.2, **sizes)
    transformers.WhisperModel(config).save_pretrained(root / "audio")
    transformers.WhisperFeatureExtractor().save_pretrained(root / "audio")

    letters = {name: number for number, name in enumerate(["?", *"abcdefghijklmnopqrstuvwxyz é"])}
    tokenizer = Tokenizer(models.BPE(letters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(root / "text")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=len(letters), hidden_size=8, **sizes)
    transformers.BertModel(config).save_pretrained(root / "text")

    (root / "flow").mkdir()
    save_file(resnet18().state_dict(), root / "flow/model.safetensors")
    return root


@pytest.fixture(scope="session")
def as_root():
    """Runs a command that mounts or makes a network."""
    if os.geteuid():
        pytest.skip("this needs root")
    return lambda *command: subprocess.run(list(map(str, command)), check=True)
