"""From a command's arguments to its settings."""

import os
import re
from collections.abc import Mapping, Sequence

from cm2ray.config.messages import convert_validation_errors
from cm2ray.config.recipes import (
    DEMO_RECIPE,
    apply_layer,
    list_shipped_recipes,
    read_recipe,
)
from cm2ray.config.settings import (
    TRAINING_KEYS,
    Settings,
    validate_sensor_overrides,
)
from cm2ray.config.trees import (
    Tree,
    convert_nulls,
    merge_trees,
    nest_overrides,
)
from cm2ray.errors import UserError
from cm2ray.networks.transformers_clip import get_backbone_clip
from cm2ray.yaml_parsing import parse_yaml

DEMO_MANIFEST = "demo"
COMMANDS = {"cm2net": "continual", "cm3t": "adapt"}


def parse_arguments(
    arguments: Sequence[str], default: str | None = None
) -> tuple[str | None, Tree]:
    """Split a command's ``[RECIPE] [key=value ...]``."""
    recipe = default
    if arguments and not re.match(r"[\w.]+=", arguments[0]):
        recipe, *arguments = arguments
    overrides: Tree = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not (key and equals):
            raise UserError(f"{argument!r} is not of the form key=value")
        # The last argument for a key wins, so that a script can append to a shared command.
        overrides.pop(key, None)
        is_collection = text.startswith(("[", "{"))
        overrides[key] = convert_nulls(parse_yaml(text, key) if is_collection else text)
    return recipe, overrides


def load_settings(
    recipe: str | os.PathLike[str] | None,
    overrides: Mapping[str, object],
    method: str | None = None,
) -> Settings:
    """``overrides`` may have dotted keys, nested dictionaries or both.

    ``method`` is set by a command that supports only one method. Without a ``recipe``, only the
    demo runs.
    """
    if recipe is None:
        if overrides.get("manifest", DEMO_MANIFEST) != DEMO_MANIFEST:
            raise UserError(
                f"manifest={overrides['manifest']} needs a recipe as the first argument, such as "
                f"laptop. The shipped recipes are {', '.join(list_shipped_recipes())}. The demo "
                "recipe trains a toy network that suits only its generated clips"
            )
        recipe = DEMO_RECIPE
    tree = read_recipe(os.fspath(recipe))
    if method:
        tree = {"method": method} | tree
    changes = nest_overrides(overrides)
    tree = apply_layer(tree, changes)
    recipe_command = COMMANDS.get(str(tree.get("method")))
    if method and recipe_command not in (None, COMMANDS[method]):
        raise UserError(f"The recipe {recipe} is for `cm2ray {recipe_command}`")
    with convert_validation_errors():
        settings = Settings.model_validate(tree)
    _reject_foreign_keys(settings)
    validate_sensor_overrides(settings)
    settings = _adopt_backbone_clips(settings, tree).add_camera_defaults(changes)
    settings._training_overrides = {key: changes[key] for key in TRAINING_KEYS if key in changes}
    return settings


def _reject_foreign_keys(settings: Settings) -> None:
    invalid_keys = settings.foreign_keys & settings.model_fields_set
    if not invalid_keys:
        return
    key = min(invalid_keys)
    message = f"{key} is no setting of `cm2ray {COMMANDS[settings.method]}`."
    if key == "encoder":
        message += " Its network is set with backbone."
    raise UserError(message)


def _adopt_backbone_clips(settings: Settings, tree: Tree) -> Settings:
    """Take what ``tree`` leaves unset of each clip format from its ``transformers`` backbone."""
    sensor_changes = {}
    for sensor, overrides in settings.sensors.items():
        if "weights" in overrides.get("encoder", {}):
            encoder = settings.get_sensor_settings(sensor).encoder
            sensor_changes[sensor] = get_backbone_clip(encoder, overrides)
    changes = get_backbone_clip(settings.encoder, tree)
    if not changes and not any(sensor_changes.values()):
        return settings
    with convert_validation_errors():
        return Settings.model_validate(merge_trees(tree, changes | {"sensors": sensor_changes}))
