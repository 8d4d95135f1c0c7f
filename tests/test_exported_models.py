"""An exported directory as a model: shared backbones, encoded frames, int8 and bad files."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
import transformers_models
from support import CLASSES, CM2NET_MODEL, randomize, run_cli, upload, write_action_recording

from cm2ray import Recognizer, UserError
from cm2ray.export import quantization
from cm2ray.model.cm2net.metadata import CM2NetMetadata, SensorMetadata
from cm2ray.model.onnx_backend import OnnxBranch
from cm2ray.model.serialization import write_model
from cm2ray.model.weights import WeightStore
from cm2ray.networks.sensor import Sensor, VideoBackbone
from cm2ray.networks.settings import Architecture, EncoderSettings, EncoderSpec
from cm2ray.networks.transformers_loading import load_transformers_backbone
from cm2ray.networks.uniformer import UniFormerV2
from cm2ray.signals.settings import ClipFormat

CLIP = np.load(CM2NET_MODEL.parent / "clip.npz")
ARCHITECTURE = Architecture(64, 1, 2, 8, 32, global_blocks=0)


@pytest.fixture(scope="module")
def per_frame_model(tmp_path_factory):
    """Two cameras on one random backbone, which encodes each frame separately."""
    root = tmp_path_factory.mktemp("per_frame")
    spec = EncoderSpec(ARCHITECTURE, 8, None, True, 8)
    weights = WeightStore(str(root / "weights"))
    torch.manual_seed(0)
    backbone = weights.save_state_dict("trunk", randomize(UniFormerV2(ARCHITECTURE)).state_dict())
    sensors = [
        SensorMetadata(
            name=name,
            clip=ClipFormat(8, 32),
            encoder=encoder,
            trunk=backbone,
            head=weights.save_state_dict("head", Sensor(encoder).get_head_weights()),
        )
        for name, encoder in (("rgb", spec), ("ir", EncoderSpec(ARCHITECTURE, 8, 4, False, 8)))
    ]
    metadata = CM2NetMetadata(
        classes=CLASSES,
        label_embeddings=weights.save_tensor("labels", torch.eye(8)[:3]),
        sensors=sensors,
        clip_seconds=1.6,
        temperatures={},
        windows={"temperatures": {}, "thresholds": {}},
        lineage=[],
    )
    write_model(metadata, weights.directory, str(root / "model"))
    return root / "model"


@pytest.fixture(scope="module")
def per_frame_export(per_frame_model):
    directory = per_frame_model.parent / "onnx"
    result = run_cli("export", per_frame_model, "--out", directory)
    assert result.returncode == 0, result.stderr
    return directory


def test_export_gives_the_models_predictions_timeline_and_events(cm2net_export, tmp_path):
    files = write_action_recording(tmp_path, ["moving_left", "moving_up", "moving_down"], 1.4)
    exported, original = Recognizer.load(cm2net_export), Recognizer.load(CM2NET_MODEL)
    inputs = {"rgb": CLIP["rgb"], "depth": CLIP["depth"]}
    expected = original.predict(**inputs).probabilities
    assert exported.predict(**inputs).probabilities == pytest.approx(expected, abs=1e-4)
    for method in ("timeline", "events"):
        actual, expected = (getattr(each, method)(**files) for each in (exported, original))
        assert [event.label for event in actual] == [event.label for event in expected] != []
        assert [e.start for e in actual] == pytest.approx([e.start for e in expected], abs=2e-3)


def test_export_on_s3_is_evaluated_like_its_model(cm2net_export, demo_manifest, bucket, cli):
    upload(cm2net_export, f"{bucket}/onnx")
    outputs = [
        json.loads(cli("evaluate", model, demo_manifest, "--json")[1])
        for model in (f"{bucket}/onnx", CM2NET_MODEL)
    ]
    actual, expected = ({name: entry["top1"] for name, entry in each.items()} for each in outputs)
    assert actual == expected


def test_cameras_with_one_backbone_store_it_once(per_frame_export):
    index = json.loads((per_frame_export / "export.json").read_text())
    [data_name] = index["sensors"]["rgb"]["data_files"]
    assert index["sensors"]["ir"]["data_files"] == [data_name]
    state = randomize_backbone().state_dict()
    weight = state["resblocks.0.mlp.c_fc.weight"].numpy()
    content = b"".join(path.read_bytes() for path in per_frame_export.iterdir())
    assert content.count(weight.tobytes()) + content.count(weight.T.tobytes()) == 1


def randomize_backbone():
    torch.manual_seed(0)
    return randomize(UniFormerV2(ARCHITECTURE))


def test_new_models_graph_gives_the_scores_of_predict_without_jpeg(
    per_frame_model, per_frame_export
):
    frames = np.random.default_rng(0).integers(256, size=(8, 36, 36, 3), dtype=np.uint8)
    session = onnxruntime.InferenceSession(per_frame_export / "rgb.onnx")
    [scores], _ = session.run(None, {"frames": frames[None]})
    expected = Recognizer.load(per_frame_model).predict(rgb=frames).scores
    assert dict(zip(CLASSES, scores, strict=True)) == pytest.approx(expected, abs=1e-5)


def test_stream_encodes_each_frame_once_and_scores_as_without_sharing(
    per_frame_model, per_frame_export, monkeypatch
):
    encoded_counts = []
    encode_frames = OnnxBranch.encode_frames

    def count_frames(self, frames):
        encoded_counts.append(len(frames))
        return encode_frames(self, frames)

    monkeypatch.setattr(OnnxBranch, "encode_frames", count_frames)
    frames = np.random.default_rng(0).integers(256, size=(120, 36, 36, 3), dtype=np.uint8)
    original = Recognizer.load(per_frame_model)
    streams = [Recognizer.load(per_frame_export).stream(), original.stream()]
    assert streams[0].step == pytest.approx(0.6)
    for index, frame in enumerate(frames):
        predictions = [stream.push(index / 25, rgb=frame) for stream in streams]
        if predictions[0]:
            sample = original.sample(rgb=frames[index - 38 : index : 5])
            [expected] = original.model.compute_scores([sample], sliding_window=True)
            for prediction in predictions:
                actual = [prediction.scores[name] for name in CLASSES]
                assert actual == pytest.approx(expected, abs=1e-5)
    assert encoded_counts == [8, 3, 3, 3, 3, 3]


@pytest.mark.parametrize("model_type", ["dinov2", "resnet", "vit"])
def test_image_backbones_give_the_same_features_frame_by_frame(model_type, tmp_path):
    transformers_models.save_model(model_type, tmp_path)
    settings = EncoderSettings("transformers", str(tmp_path))
    architecture, state, *_ = load_transformers_backbone(settings, 32, 4)
    spec = EncoderSpec(architecture, 4, None, True)
    backbone = VideoBackbone(spec, state).eval()
    frames = torch.randint(256, (2, 4, 32, 32, 3), dtype=torch.uint8)
    vectors = backbone.encode_frames(frames.flatten(0, 1)[:, None]).unflatten(0, (2, 4))
    assert spec.encodes_frames_separately
    torch.testing.assert_close(backbone.combine_frames(vectors), backbone(frames))


def test_int8_is_kept_only_for_the_sensor_whose_predictions_hold(
    sensor_output, sensor_manifest, sensor_export, tmp_path, cli, monkeypatch
):
    quantize_graph = quantization.quantize_graph

    def corrupt_microphone(source, target):
        quantize_graph(source, target)
        if source.name == "mic.onnx":
            negate_integer_weights(target)

    def copy_graphs(self, directory):
        shutil.copy(sensor_export / self.file_names[0], directory)

    monkeypatch.setattr(quantization, "quantize_graph", corrupt_microphone)
    monkeypatch.setattr("cm2ray.export.graphs.SensorExporter.write_graphs", copy_graphs)
    status, output, _ = cli(
        "export", sensor_output / "model", "--out", tmp_path, "--int8", sensor_manifest
    )
    assert status == 0 and "wrist: int8 predicts as float32 on 60 of 60 clips" in output
    sensors = json.loads(cli("info", tmp_path, "--json")[1])["sensors"]
    assert (sensors["wrist"]["export"], sensors["mic"]["export"]) == ("int8", "float32")
    assert (tmp_path / "wrist.onnx").stat().st_size < (sensor_export / "wrist.onnx").stat().st_size
    recognizer = Recognizer.load(tmp_path)
    files = [sensor_manifest.parent / f"{number}.csv" for number in range(3)]
    assert recognizer.predict_batch(wrist=files) == [recognizer.predict(wrist=f) for f in files]


def negate_integer_weights(path):
    import onnx

    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8:
            tensor.raw_data = (-onnx.numpy_helper.to_array(tensor)).tobytes()
            tensor.ClearField("int32_data")
    onnx.save(model, path)


def test_bad_exports_and_uses_are_named(cm2net_export, cli, tmp_path, demo_manifest):
    directory = shutil.copytree(cm2net_export, tmp_path / "onnx")
    assert "is an export" in cli("export", directory, "--out", tmp_path / "again")[2]
    assert "holds a model" in cli("export", CM2NET_MODEL, "--out", CM2NET_MODEL)[2]
    (directory / "depth.onnx").write_bytes((directory / "rgb.onnx").read_bytes())
    with pytest.raises(UserError, match=r"depth\.onnx is corrupt"):
        Recognizer.load(directory)
    (directory / "export.json").write_text('{"export_version": 1, "files": []}')
    with pytest.raises(UserError, match="Run `cm2ray export` again"):
        Recognizer.load(directory)
