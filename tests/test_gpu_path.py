"""The code paths of GPU training, tested on the CPU and also on a GPU if one is available."""

import numpy as np
import pytest
import torch
import toy
from torch.utils._python_dispatch import TorchDispatchMode

from cm2ray.config import load_settings
from cm2ray.data.batches import BatchPlan, BatchSource, Column
from cm2ray.data.manifest_reading import read_manifest
from cm2ray.signals.readers import ClipReader
from cm2ray.signals.recordings import identify_clips
from cm2ray.signals.settings import Augmentation, ClipFormat
from cm2ray.signals.store import ClipStore
from cm2ray.signals.video_signal import VideoSignal
from cm2ray.training.engine import Engine, compile_networks
from cm2ray.training.prefetch import load_in_background, prefetch_batches

DEVICES = [torch.device("cpu")]
if torch.cuda.is_available():
    DEVICES.append(torch.device("cuda", 0))
STAGE_BUILDERS = [toy.build_stage, toy.build_adapt_stage]


def load_first_groups(build, device):
    source = toy.build_source() if build is toy.build_stage else toy.build_adapt_source()
    arrays = (source.load_batch([n], 0, 1) for n in range(toy.PLAN.groups_per_step))
    return list(prefetch_batches(arrays, device, {}))


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("sensor", ["rgb", "ir"])
def test_device_decoding_and_augmentation_match_readers(demo_manifest, tmp_path, sensor, device):
    sources = [clip.sources[sensor] for clip in read_manifest(str(demo_manifest)).clips[:9]]
    store = ClipStore(str(tmp_path), VideoSignal(ClipFormat(4, 48)))
    refs = identify_clips(sources)
    for source, ref in refs.items():
        list(store.store_clips(source.recording, {source.span: ref}))
    reader = ClipReader(store, Augmentation(min_area=0.3, brightness=0.5, flip=True))
    column = Column(reader, [None, *refs.values()])
    plain = BatchSource(BatchPlan(7, 3, 7, 7, 2, 0), {"input": column}, {})
    jpeg_source, formats = plain.defer_jpeg_decoding()
    for position in range(4):
        expected = plain.load_batch([position], 0, 1)
        [batch] = prefetch_batches(
            iter([jpeg_source.load_batch([position], 0, 1)]), device, formats
        )
        difference = np.abs(batch["input"].cpu().numpy().astype(int) - expected["input"])
        if device.type == "cpu":
            assert difference.max() <= 2
        else:
            # nvJPEG upsamples chroma differently from libjpeg.
            assert difference.mean() < 2
        assert np.array_equal(batch["input_present"].cpu(), expected["input_present"])


def test_gpu_workers_use_nvjpeg_only_on_request():
    from cm2ray.runtime.hardware import Hardware
    from cm2ray.runtime.interface import RuntimeSettings
    from cm2ray.runtime.worker import WorkerSettings

    def build_worker(overrides):
        decode = load_settings("demo", overrides).decode
        settings = RuntimeSettings(1, 0, "gpu", "bf16", False, decode, 60, 60, 8)
        return WorkerSettings(Hardware(1, True, "bf16", 1, (8,), 1), settings, "", None)

    assert not build_worker({}).decodes_on_device
    assert build_worker({"decode": "device"}).decodes_on_device


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_background_loading_preserves_order_and_errors(device):
    def generate_batches():
        yield from ({"n": torch.full((1000,), n, device=device)} for n in range(5))
        raise OSError("gone")

    sums = []
    with pytest.raises(OSError, match="gone"):
        sums.extend(
            batch["n"].sum().item() for batch in load_in_background(generate_batches(), device)
        )
    assert sums == [0, 1000, 2000, 3000, 4000]


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("activation_checkpointing", [False, True])
@pytest.mark.parametrize("build", STAGE_BUILDERS)
def test_networks_compile_without_graph_breaks_and_match_eager_gradients(
    build, activation_checkpointing, device
):
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    batch = load_first_groups(build, device)[0]
    plain, compiled = (
        build(activation_checkpointing=activation_checkpointing).to(device) for _ in range(2)
    )
    compile_networks(compiled, fullgraph=True, backend=record_graph)
    for stage in (plain, compiled):
        torch.manual_seed(0)
        stage(batch).backward()
        stage(batch).backward()
    assert graphs and plain.state_dict().keys() == compiled.state_dict().keys()
    for one, other in zip(plain.parameters(), compiled.parameters(), strict=True):
        torch.testing.assert_close(one.grad, other.grad)


def compute_gradient(stage, batch, in_bf16=True):
    stage.zero_grad()
    with torch.autocast(batch["input"].device.type, torch.bfloat16, in_bf16):
        loss = stage(batch)
    loss.backward()
    return torch.cat([p.grad.flatten() for p in stage.parameters() if p.requires_grad])


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("build", STAGE_BUILDERS)
def test_traced_backward_pass_keeps_each_modules_precision(build, device):
    batch = load_first_groups(build, device)[0]
    plain, compiled = (build().to(device) for _ in range(2))
    compile_networks(compiled, fullgraph=True, backend="aot_eager")
    gradients = [compute_gradient(stage, batch) for stage in (plain, compiled, compiled)]
    assert (gradients[2] - gradients[0]).norm() < 0.02 * gradients[0].norm()


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("build", STAGE_BUILDERS)
def test_inductor_bf16_gradients_are_as_accurate_as_eager_gradients(build, device):
    batch = load_first_groups(build, device)[0]
    plain, compiled = (build().to(device) for _ in range(2))
    compile_networks(compiled, fullgraph=True)
    exact = compute_gradient(plain, batch, in_bf16=False)
    # The first pass of a network that is to be compiled runs eagerly.
    before, after = (
        (compute_gradient(compiled, batch) - exact).norm() / exact.norm() for _ in range(2)
    )
    assert after < min(1.5 * before, 0.1)
    assert after != before, "the second pass was not compiled"


class SynchronizationRecorder(TorchDispatchMode):
    """Records each operation whose result the host would have to wait for."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        synchronizing_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        indices = arguments[1] if operation is torch.ops.aten.index.Tensor else None
        uses_integer_indices = indices and all(m is None or m.dtype != torch.bool for m in indices)
        if synchronizing_tags & set(operation.tags) and not uses_integer_indices:
            self.operations.append(operation)
        return operation(*arguments, **options or {})


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("build", STAGE_BUILDERS)
@pytest.mark.parametrize("measures_gradient", [False, True])
def test_engine_step_never_synchronizes_with_device(build, device, measures_gradient):
    engine = Engine(build(), toy.SETTINGS, toy.PLAN.groups_per_step, "bf16", device)
    batches = load_first_groups(build, device)
    engine.step(batches)
    with SynchronizationRecorder() as recorder:
        loss = engine.step(batches, measures_gradient=measures_gradient)
        assert recorder.operations == []
        assert np.isfinite(loss.item()) and len(recorder.operations) == 1
