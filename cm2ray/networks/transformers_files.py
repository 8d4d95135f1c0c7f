"""The input that a ``transformers`` vision model expects, from the JSON files beside its weights.

This module imports neither torch nor ``transformers``.
"""

from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from cm2ray.errors import UserError
from cm2ray.networks import pretrained
from cm2ray.networks.transformers_families import FAMILIES, VISION_TOWERS, Family, PixelStatistics

_DEFAULT_SIZE = 224
_SIZE_KEYS = ("height", "shortest_edge")

_Size = PositiveInt | dict[str, PositiveInt | None] | None
_Std = Annotated[float, Field(gt=0)]


class _VisionConfig(BaseModel):
    image_size: PositiveInt | None = None
    crop_size: PositiveInt | None = None
    num_frames: PositiveInt | None = None
    num_channels: PositiveInt = 3


class _Preprocessor(BaseModel):
    size: _Size = None
    crop_size: _Size = None
    do_center_crop: bool | None = True
    do_normalize: bool | None = True
    image_mean: tuple[float, float, float] | None = None
    image_std: tuple[_Std, _Std, _Std] | None = None


class ModelFiles(NamedTuple):
    """``config`` is the vision model's. ``frames`` is ``None`` if the model takes any number.

    ``pixels`` is ``None`` if no preprocessor configuration states the normalization.
    """

    weights_uri: str
    config: dict[str, Any]
    size: int
    frames: int | None
    pixels: PixelStatistics | None

    @property
    def model_type(self) -> str:
        return self.config["model_type"]

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]


def read_model_files(weights_name: str) -> ModelFiles:
    """``weights_name`` is the value of ``encoder.weights``."""
    weights_uri = pretrained.locate_weights(weights_name, pretrained.SAFETENSORS)
    config_uri = pretrained.get_sibling(weights_uri, "config.json")
    config = _read_vision_config(config_uri)
    vision = _parse_content(_VisionConfig, config, config_uri)
    if vision.num_channels != 3:
        raise UserError(f"{config_uri} has num_channels {vision.num_channels}; expected 3")
    family = FAMILIES[config["model_type"]]
    preprocessor = _read_preprocessor(weights_uri, family)
    config_size = vision.crop_size or vision.image_size or _DEFAULT_SIZE
    size = _get_output_size(preprocessor) or config_size
    if family.resizing == "unsupported":
        size = config_size
    frames = vision.num_frames if family.has_fixed_frames else None
    return ModelFiles(weights_uri, config, size, frames, _get_pixel_statistics(preprocessor))


def _read_vision_config(uri: str) -> dict[str, Any]:
    if not pretrained.exists(uri):
        raise UserError(f"{uri} is missing; expected the directory that save_pretrained writes")
    config = pretrained.read_json_object(uri)
    model_type = str(config.get("model_type"))
    if model_type in FAMILIES:
        return config
    if model_type not in VISION_TOWERS:
        supported_types = (FAMILIES.keys() - VISION_TOWERS.values()) | VISION_TOWERS.keys()
        raise UserError(
            f"{uri} has the model_type {model_type}; expected one of "
            + ", ".join(sorted(supported_types))
        )
    tower_config = config.get("vision_config", {})
    if not isinstance(tower_config, dict):
        raise UserError(f"{uri} is corrupt: vision_config is not a JSON object")
    return tower_config | {"model_type": VISION_TOWERS[model_type]}


def _read_preprocessor(weights_uri: str, family: Family) -> _Preprocessor:
    for name in family.preprocessor_files:
        uri = pretrained.get_sibling(weights_uri, name)
        if pretrained.exists(uri):
            return _parse_content(_Preprocessor, pretrained.read_json_object(uri), uri)
    return _Preprocessor()


def _parse_content[T: BaseModel](schema: type[T], content: dict[str, Any], uri: str) -> T:
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise UserError(f"{uri}: {first_error['loc'][0]}: {first_error['msg']}") from None


def _get_output_size(preprocessor: _Preprocessor) -> int | None:
    size = preprocessor.size
    if preprocessor.do_center_crop and preprocessor.crop_size:
        size = preprocessor.crop_size
    if isinstance(size, dict):
        return next((size[key] for key in _SIZE_KEYS if size.get(key)), None)
    return size


def _get_pixel_statistics(preprocessor: _Preprocessor) -> PixelStatistics | None:
    if preprocessor.do_normalize is False:
        return PixelStatistics((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
    if preprocessor.image_mean and preprocessor.image_std:
        return PixelStatistics(preprocessor.image_mean, preprocessor.image_std)
    return None
