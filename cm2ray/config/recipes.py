"""Reading a recipe, with those that it extends."""

from importlib.resources import files

from cm2ray import storage
from cm2ray.config.schema import PER_SENSOR
from cm2ray.config.trees import Tree, apply_changes, convert_nulls, get_encoder_type
from cm2ray.errors import UserError, prefix_user_errors, suggest_name
from cm2ray.networks.settings import EncoderSettings
from cm2ray.networks.transformers_clip import remove_inherited_clip
from cm2ray.signals.text_encoding import decode_text
from cm2ray.yaml_parsing import MAX_DEPTH, parse_yaml

DEMO_RECIPE = "demo"
DEFAULT_CM3T_RECIPE = "cm3t-laptop"
DEFAULT_UPDATE_RECIPE = "laptop"
COMPACT_RECIPE = "compact"
CLIP_RECIPE = "laptop-clip"


def list_shipped_recipes() -> list[str]:
    names = (file.name for file in files("cm2ray.configs").iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def read_recipe(name: str, extended_by: tuple[str, ...] = ()) -> Tree:
    if name in list_shipped_recipes():
        source = name
        content = files("cm2ray.configs").joinpath(f"{name}.yaml").read_bytes()
    else:
        base_directory = storage.get_parent(extended_by[-1]) if extended_by else ""
        source = storage.resolve_uri(name, base_directory)
        if not storage.exists(source):
            raise UserError(
                f"The recipe {name!r} is neither a file nor one of "
                f"{', '.join(list_shipped_recipes())}.{suggest_name(name, list_shipped_recipes())}"
            )
        content = storage.read_bytes(source)
    if source in extended_by:
        raise UserError(f"The recipe {name} extends itself")
    if len(extended_by) > MAX_DEPTH:
        raise UserError(f"extends: the recipe {name} is more than {MAX_DEPTH} levels deep")
    with prefix_user_errors(name):
        text = decode_text(content)
    tree = convert_nulls(parse_yaml(text, name)) or {}
    if not isinstance(tree, dict):
        raise UserError(f"The recipe {name} must hold `key: value` lines")
    _migrate_search_trackers(tree)
    parent = tree.pop("extends", None)
    if not parent:
        return tree
    parent_tree = read_recipe(str(parent), (*extended_by, source))
    return apply_layer(parent_tree, tree)


def _migrate_search_trackers(tree: Tree) -> None:
    """A ``settings.yaml`` of version 0.2 has ``trackers`` in its ``search`` section."""
    search = tree.get("search")
    if isinstance(search, dict) and (trackers := search.pop("trackers", None)):
        tree.setdefault("trackers", trackers)


def apply_layer(base: Tree, changes: Tree) -> Tree:
    """Apply a recipe to the one that it extends, or a command's overrides to a recipe."""
    base = apply_changes(base, read_encoder_defaults(base, changes))
    return apply_changes(remove_inherited_clip(base, changes), changes)


def read_encoder_defaults(base: Tree, changes: Tree) -> Tree:
    """The settings that a change to or from the compact encoder brings with it.

    Its clip format and schedule suit no other encoder, and no other encoder's suit it.
    """
    old_type = get_encoder_type(base, EncoderSettings.type)
    new_type = get_encoder_type(changes, old_type)
    if new_type in (old_type, "series") or "compact" not in (old_type, new_type):
        return {}
    recipe = read_recipe(COMPACT_RECIPE if new_type == "compact" else CLIP_RECIPE)
    return {key: recipe[key] for key in PER_SENSOR if key in recipe}
