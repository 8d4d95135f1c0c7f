"""How the supported vision models of ``transformers`` differ. This module imports no torch."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

ChannelValues = tuple[float, float, float]

_IMAGE_PREPROCESSOR = "preprocessor_config.json"
_VIDEO_PREPROCESSOR = "video_preprocessor_config.json"


class PixelStatistics(NamedTuple):
    mean: ChannelValues
    std: ChannelValues


_IMAGENET = PixelStatistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_OPENAI = PixelStatistics((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
_SYMMETRIC = PixelStatistics((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


class LayerNames(NamedTuple):
    """The submodules of a transformer layer to which adapters attach."""

    attention_norm: str
    attention: str
    mlp_norm: str
    mlp: str


_DINO_LAYER = LayerNames("norm1", "attention", "norm2", "mlp")
_CLIP_LAYER = LayerNames("layer_norm1", "self_attn", "layer_norm2", "mlp")
_VIT_LAYER = LayerNames("layernorm_before", "attention", "layernorm_after", "mlp")
_VIDEOMAE_LAYER = _VIT_LAYER._replace(mlp="output")


@dataclass(frozen=True)
class Family:
    """``default_pixels`` apply to a model that has no preprocessor configuration.

    ``layer_names`` is ``None`` for a convolutional network. ``takes_clips`` is false for a model
    whose batch is one of frames. ``resizing`` is how a model takes another size than its own:
    ``argument`` is with ``interpolate_pos_encoding=True``, and ``config`` with another
    ``crop_size``.
    """

    class_name: str
    default_pixels: PixelStatistics
    layer_names: LayerNames | None
    resizing: Literal["automatic", "argument", "config", "unsupported"] = "automatic"
    takes_clips: bool = False
    has_fixed_frames: bool = False
    # The usual file comes first, because offline the Hub's cache cannot tell that one is missing.
    preprocessor_files: tuple[str, ...] = (_IMAGE_PREPROCESSOR, _VIDEO_PREPROCESSOR)


# By the ``model_type`` of the vision model's configuration.
FAMILIES = {
    "clip_vision_model": Family("CLIPVisionModel", _OPENAI, _CLIP_LAYER, "argument"),
    "convnext": Family("ConvNextModel", _IMAGENET, None),
    "dinov2": Family("Dinov2Model", _IMAGENET, _DINO_LAYER),
    "dinov2_with_registers": Family("Dinov2WithRegistersModel", _IMAGENET, _DINO_LAYER),
    "dinov3_vit": Family("DINOv3ViTModel", _IMAGENET, _DINO_LAYER),
    "resnet": Family("ResNetModel", _IMAGENET, None),
    "siglip_vision_model": Family("SiglipVisionModel", _SYMMETRIC, _CLIP_LAYER, "argument"),
    "videomae": Family(
        "VideoMAEModel",
        _IMAGENET,
        _VIDEOMAE_LAYER,
        "unsupported",
        takes_clips=True,
        has_fixed_frames=True,
    ),
    "vit": Family("ViTModel", _SYMMETRIC, _VIT_LAYER, "argument"),
    "vjepa2": Family(
        "VJEPA2Model",
        _IMAGENET,
        _DINO_LAYER,
        "config",
        takes_clips=True,
        preprocessor_files=(_VIDEO_PREPROCESSOR, _IMAGE_PREPROCESSOR),
    ),
    "xclip_vision_model": Family(
        "XCLIPVisionModel", _IMAGENET, _CLIP_LAYER, "argument", has_fixed_frames=True
    ),
}

# Of a model with a text tower, only the vision tower is used.
VISION_TOWERS = {
    "clip": "clip_vision_model",
    "siglip": "siglip_vision_model",
    "xclip": "xclip_vision_model",
}
