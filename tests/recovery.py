"""One small run on Ray, which the fault tolerance tests start, interrupt and inspect."""

import torch
from background_job import BackgroundJob

from cm2ray import storage
from cm2ray.model.serialization import read_metadata
from cm2ray.model.weights import WeightStore

STEPS_PER_EPOCH = 9


class Run:
    """``options`` are passed to each ``BackgroundJob``."""

    def __init__(self, manifest, tiny_clip, output_directory, *overrides, **options):
        self.output_directory = str(output_directory)
        self._options = options
        self.arguments = (
            "demo",
            f"manifest={manifest}",
            f"output={output_directory}",
            f"text.weights={tiny_clip}",
            "modalities=[rgb]",
            "epochs=6",
            "checkpoint_seconds=0",
            *overrides,
        )

    def start(self, *overrides, **options):
        return BackgroundJob("continual", *self.arguments, *overrides, **self._options | options)

    def run_to_completion(self, *overrides):
        with self.start(*overrides) as driver:
            assert driver.wait_for_exit() == 0, driver.output

    def list_checkpoints(self):
        return self._list_files("cache/stage", ".safetensors")

    def get_checkpoint_step(self):
        """The step of the newest checkpoint, or 0 if there is none."""
        names = (uri.rpartition("/")[2] for uri in self.list_checkpoints())
        return max((int(name[:9]) for name in names), default=0)

    def read_history(self):
        [record_uri] = self._list_files("cache/stage", "done.json")
        return storage.read_json(record_uri)["history"]

    def read_last_log(self):
        return storage.read_bytes(self._list_files("logs", ".log")[-1]).decode()

    def load_weights(self):
        model_directory = f"{self.output_directory}/model"
        metadata = read_metadata(model_directory)
        [sensor] = metadata.sensors
        store = WeightStore(model_directory)
        files = metadata.label_embeddings, sensor.trunk, sensor.head
        return [store.load_state_dict(file) for file in files]

    def _list_files(self, subdirectory, suffix):
        directory = f"{self.output_directory}/{subdirectory}"
        names = (name for name, _ in storage.list_files(directory))
        return sorted(f"{directory}/{name}" for name in names if name.endswith(suffix))


def assert_same_results(run, expected):
    torch.testing.assert_close(run.load_weights(), expected.load_weights(), atol=1e-6, rtol=0)
    # The model is the best epoch's. The history covers the later ones too.
    torch.testing.assert_close(run.read_history(), expected.read_history(), atol=1e-6, rtol=0)
