"""What a CLIP's tensors do not show: each tower's activation and number of attention heads."""

from typing import Any, Literal, NamedTuple

from cm2ray.errors import UserError
from cm2ray.networks import pretrained
from cm2ray.networks.settings import EncoderSettings
from cm2ray.networks.uniformer_weights import HEAD_WIDTH

_QUICK_GELU = "quick_gelu"

Tower = Literal["text", "vision"]


class TowerConfig(NamedTuple):
    """The defaults are those of OpenAI's models."""

    activation: str = _QUICK_GELU
    head_width: int = HEAD_WIDTH


def read_tower_config(weights_uri: str, tower: Tower) -> TowerConfig:
    """From the configuration file of OpenCLIP or ``transformers`` beside the weights, if any."""
    if weights_uri.startswith(pretrained.DEFAULT_CLIP):
        return TowerConfig()
    parsers = {
        "open_clip_config.json": _parse_open_clip_config,
        "config.json": _parse_transformers_config,
    }
    for name, parse_config in parsers.items():
        uri = pretrained.get_sibling(weights_uri, name)
        if pretrained.exists(uri):
            return parse_config(pretrained.read_json_object(uri), tower)
    return TowerConfig()


def validate_clip_config(weights_uri: str, settings: EncoderSettings) -> None:
    """Reject a CLIP whose image tower computes something else with tensors of the same shapes."""
    config = read_tower_config(weights_uri, "vision")
    if config.activation != _QUICK_GELU:
        raise UserError(
            f"encoder.weights: {weights_uri} was trained with the activation {config.activation}, "
            f"and UniFormerV2 uses {_QUICK_GELU}. Choose a CLIP with QuickGELU, such as OpenAI's"
        )
    if config.head_width != HEAD_WIDTH and "heads" not in settings.sizes:
        raise UserError(
            f"encoder.weights: {weights_uri} has attention heads of width {config.head_width}, "
            f"not {HEAD_WIDTH}. Set encoder.heads to their number"
        )


def _parse_open_clip_config(content: dict[str, Any], tower: Tower) -> TowerConfig:
    model = content.get("model_cfg", content)
    activation = _QUICK_GELU if model.get("quick_gelu") else "gelu"
    sizes = model.get(f"{tower}_cfg", {})
    if "heads" in sizes and "width" in sizes:
        return TowerConfig(activation, sizes["width"] // sizes["heads"])
    return TowerConfig(activation, sizes.get("head_width", HEAD_WIDTH))


def _parse_transformers_config(content: dict[str, Any], tower: Tower) -> TowerConfig:
    if not str(content.get("model_type")).startswith("clip"):
        return TowerConfig()
    from transformers import CLIPTextConfig, CLIPVisionConfig

    config_class = CLIPTextConfig if tower == "text" else CLIPVisionConfig
    config = config_class.from_dict(content.get(f"{tower}_config", content))
    return TowerConfig(config.hidden_act, config.hidden_size // config.num_attention_heads)
