"""A tiny random model of each supported ``transformers`` type, saved as on the Hub."""

import json

import torch
import transformers
from support import randomize

SIZE = 32
FRAMES = 4
PIXEL_MEAN = (0.3, 0.5, 0.6)
PIXEL_STD = (0.2, 0.3, 0.4)

_LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION = _LAYERS | {"intermediate_size": 32, "image_size": SIZE, "patch_size": 8}
_TEXT = _LAYERS | {"intermediate_size": 32, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
_TOWERS = {"text_config": _TEXT, "vision_config": _VISION}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_XCLIP_VISION = {"num_frames": FRAMES, "mit_hidden_size": 8, "mit_intermediate_size": 8}
_PREDICTOR = {"pred_hidden_size": 12, "pred_num_attention_heads": 1, "pred_num_hidden_layers": 1}

# By model_type: the class that is saved, with a task head where the Hub's models have one.
MODELS = {
    "clip": ("CLIPModel", _TOWERS),
    "convnext": ("ConvNextForImageClassification", _STAGES | {"num_stages": 2}),
    "dinov2": ("Dinov2Model", _VISION),
    "dinov2_with_registers": ("Dinov2WithRegistersModel", _VISION),
    "dinov3_vit": ("DINOv3ViTModel", _VISION | {"num_register_tokens": 2}),
    "resnet": ("ResNetForImageClassification", _STAGES | {"embedding_size": 8}),
    "siglip": ("SiglipModel", _TOWERS),
    "videomae": ("VideoMAEForVideoClassification", _VISION | {"num_frames": FRAMES}),
    "vit": ("ViTForImageClassification", _VISION),
    "vjepa2": ("VJEPA2Model", _LAYERS | _PREDICTOR | {"crop_size": SIZE, "patch_size": 8}),
    "xclip": (
        "XCLIPModel",
        _TOWERS | {"vision_config": _VISION | _XCLIP_VISION, "projection_dim": 8},
    ),
}


def save_model(model_type, directory):
    """Returns the model that was saved."""
    class_name, sizes = MODELS[model_type]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = randomize(model_class(model_class.config_class(**sizes))).eval()
    model.save_pretrained(directory)
    preprocessor = {"size": SIZE, "image_mean": PIXEL_MEAN, "image_std": PIXEL_STD}
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return model
