"""The frozen networks whose outputs CM²-Net stores for each clip."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from cm2ray import storage
from cm2ray.model.cm2net.branch import load_sensor
from cm2ray.model.cm2net.metadata import SensorMetadata
from cm2ray.model.weight_files import WeightFile
from cm2ray.model.weights import WeightStore
from cm2ray.networks.sensor import Sensor, build_trunk
from cm2ray.networks.settings import EncoderSpec
from cm2ray.pipeline.feature_extraction import NetworkBuilder
from cm2ray.signals.readers import ClipReader, FeatureStore


@dataclass(frozen=True)
class FrozenBackboneBuilder:
    """Trained adapters are in ``head``. Without it, the adapters do not change the output."""

    spec: EncoderSpec
    file: WeightFile
    head: WeightFile | None = None

    def build_network(self, weights: WeightStore) -> nn.Module:
        backbone = build_trunk(self.spec, weights.load_state_dict(self.file))
        if self.head:
            Sensor(self.spec, backbone).load_head_weights(weights.load_state_dict(self.head))
        return backbone


class _SensorFeature(nn.Module):
    def __init__(self, sensor: Sensor) -> None:
        super().__init__()
        self.sensor = sensor

    def forward(self, inputs: Tensor) -> Tensor:
        return self.sensor(inputs).feature


@dataclass(frozen=True)
class SensorFeatureBuilder:
    """A trained sensor's feature, which prompts the later sensors."""

    sensor: SensorMetadata
    with_backbone: bool

    def build_network(self, weights: WeightStore) -> nn.Module:
        return _SensorFeature(load_sensor(self.sensor, weights, self.with_backbone))


def locate_feature_store(
    cache_directory: str, builder: NetworkBuilder, reader: ClipReader, width: int
) -> FeatureStore:
    """The store of a network's outputs for the views that ``reader`` gives.

    Its directory is named after the weights and the preprocessing, so any run that arrives at the
    same ones finds its clips there.
    """
    signal = reader.store.signal
    augmentation = replace(reader.augmentation, views=1)
    key = storage.compute_digest([builder, signal.store_key, signal.normalization, augmentation])
    return FeatureStore(f"{cache_directory}/vectors/{key}", (width,), reader.augmentation.views)
