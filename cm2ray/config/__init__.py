"""A run's settings: a YAML recipe, then ``key=value`` overrides."""

from cm2ray.config.keys import find_nearest_key, list_known_keys
from cm2ray.config.loading import COMMANDS, DEMO_MANIFEST, load_settings, parse_arguments
from cm2ray.config.messages import explain_errors
from cm2ray.config.recipes import DEFAULT_CM3T_RECIPE, DEFAULT_UPDATE_RECIPE, list_shipped_recipes
from cm2ray.config.schema import EXECUTION_KEYS, PER_SENSOR
from cm2ray.config.settings import Settings
from cm2ray.config.trees import Tree, nest_key

__all__ = [
    "COMMANDS",
    "DEFAULT_CM3T_RECIPE",
    "DEFAULT_UPDATE_RECIPE",
    "DEMO_MANIFEST",
    "EXECUTION_KEYS",
    "PER_SENSOR",
    "Settings",
    "Tree",
    "explain_errors",
    "find_nearest_key",
    "list_known_keys",
    "list_shipped_recipes",
    "load_settings",
    "nest_key",
    "parse_arguments",
]
