"""Which keys a stage's trials vary, and how a trial's values become settings."""

import json
from collections.abc import Mapping
from typing import Any

from optuna import distributions
from pydantic import ValidationError

from cm2ray.config import (
    PER_SENSOR,
    Settings,
    explain_errors,
    find_nearest_key,
    list_known_keys,
    nest_key,
)
from cm2ray.errors import UserError
from cm2ray.evaluation.settings import Range
from cm2ray.networks.plugin_settings import NUM_STAGES
from cm2ray.pipeline.search_stage import SearchScope

Values = dict[str, Any]

_RATIO = "adapters.ratio"
_OMEGA = "loss.omega"
_STAGE_RATIOS = [f"{_RATIO}.{stage + 1}" for stage in range(NUM_STAGES)]
_DEFAULT_RANGES = {
    "loss.lambda": Range(0.1, 0.9),
    "loss.epsilon": Range(0.05, 2, log=True),
    _OMEGA: Range(0, 1),
    _RATIO: Range(choices=(0.0625, 0.125, 0.25, 0.375, 0.5)),
}
# A sensor that starts from another must have these in common with it.
_DESIGN_KEYS = ("adapters.", "clip.frames", "clip.size", "encoder.type", "encoder.motion_readout")
# Balancing changes what the validation score means.
_FIXED_KEYS = ("sides", "text.descriptions", "train.balanced")
_SEARCHABLE_SECTIONS = {*PER_SENSOR, "text", "backbone", "prefix", "cross", "sides"}


def get_requested_ranges(settings: Settings) -> dict[str, Range]:
    return {key: values for key, values in settings.search.space.items() if values}


def _get_section(key: str) -> str:
    return key.split(".")[0]


class Space:
    """One stage's parameters. ``recipe_values`` are what ``settings`` has for them."""

    def __init__(self, settings: Settings, scope: SearchScope) -> None:
        self.settings = settings
        self.sensor = scope.sensor
        self._scope = scope
        ranges = self._select_ranges()
        self.recipe_values = {name: self._read_value(settings, name) for name in ranges}
        self.distributions = {name: self._build_distribution(name, ranges[name]) for name in ranges}

    def list_parameters(self, key: str) -> list[str]:
        """The parameters that a key of ``search.space`` stands for in this stage."""
        scope = self._scope
        if key.startswith("sensors."):
            _, sensor, key = key.split(".", 2)
            if sensor != scope.sensor:
                return []
        if not self._affects_stage(key):
            return []
        if key == _OMEGA:
            return [f"{_OMEGA}.{name}" for name in scope.earlier]
        if key == _RATIO and scope.has_ratio_per_stage:
            return _STAGE_RATIOS
        return [key]

    def apply_values(self, values: Mapping[str, Any]) -> Settings:
        """The recipe's own values change nothing, so the recipe's stage is found in the cache."""
        settings = self.settings
        for name, value in values.items():
            if value != self.recipe_values[name]:
                settings = self._set_value(settings, name, value)
        return settings

    def encode_values(self, values: Mapping[str, Any]) -> Values:
        """Optuna's choices must be scalars, so it gets them as JSON."""
        return {
            name: json.dumps(value) if self._is_choice(name) else value
            for name, value in values.items()
        }

    def decode_values(self, parameters: Mapping[str, Any]) -> Values:
        return {
            name: json.loads(value) if self._is_choice(name) else value
            for name, value in parameters.items()
        }

    def _is_choice(self, name: str) -> bool:
        return isinstance(self.distributions[name], distributions.CategoricalDistribution)

    def _select_ranges(self) -> dict[str, Range]:
        ranges = get_requested_ranges(self.settings)
        for key in ranges:
            _validate_key(self.settings, key)
        if not ranges:
            ranges = {
                key: values
                for key, values in _DEFAULT_RANGES.items()
                if _get_section(key) not in self.settings.foreign_keys
            }
        # A longer key names its sensor or its stage, and overrides a more general one.
        keys = sorted(ranges, key=len)
        return {name: ranges[key] for key in keys for name in self.list_parameters(key)}

    def _affects_stage(self, key: str) -> bool:
        scope = self._scope
        section = _get_section(key)
        if section == "adapters" and not scope.has_adapters:
            return False
        if key.startswith(_DESIGN_KEYS) and self._has_named_origin():
            return False
        if key == _OMEGA:
            # With one earlier sensor, its weight would only repeat epsilon.
            return len(scope.earlier) > 1
        if key.startswith(_OMEGA):
            return key.removeprefix(f"{_OMEGA}.") in scope.earlier
        if key in ("loss.epsilon", "loss.transfer"):
            return bool(scope.earlier)
        if section == "text" and self.settings.base:
            return False
        return section in PER_SENSOR or scope.is_first

    def _has_named_origin(self) -> bool:
        settings = self.settings
        all_settings = [settings, *map(settings.get_sensor_settings, settings.sensors)]
        return any(entry.encoder.start_from not in (None, "auto") for entry in all_settings)

    def _read_value(self, settings: Settings, name: str) -> Any:
        settings = settings.get_sensor_settings(self.sensor)
        if name.startswith(_OMEGA):
            default_weight = 1 / len(self._scope.earlier)
            return settings.loss.omega.get(name.removeprefix(f"{_OMEGA}."), default_weight)
        if name in _STAGE_RATIOS:
            return settings.adapters.get_ratio(_STAGE_RATIOS.index(name))
        if name.startswith("sides."):
            _, side, key = name.split(".")
            side_value = getattr(settings.get_side_settings(side), key)
            return list(side_value) if isinstance(side_value, tuple) else side_value
        value: Any = settings.to_tree()
        for part in name.split("."):
            value = value[part]
        return value

    def _set_value(self, settings: Settings, name: str, value: Any) -> Settings:
        if name in _STAGE_RATIOS:
            adapters = settings.get_sensor_settings(self.sensor).adapters
            ratios = list(map(adapters.get_ratio, range(NUM_STAGES)))
            ratios[_STAGE_RATIOS.index(name)] = value
            changes = nest_key(_RATIO, ratios)
        else:
            changes = nest_key(name, value)
        if self.sensor and _get_section(name) in PER_SENSOR:
            changes = {"sensors": {self.sensor: changes}}
        try:
            changed_settings = settings.apply_overrides(changes)
            changed_settings.get_sensor_settings(self.sensor)
        except ValidationError as error:
            raise UserError(f"search.space: {'; '.join(explain_errors(error.errors()))}") from None
        return changed_settings

    def _coerce_value(self, name: str, value: Any) -> Any:
        """``value`` as the settings hold it once they have validated it."""
        return self._read_value(self._set_value(self.settings, name, value), name)

    def _coerce_bound(self, name: str, bound: float) -> float:
        return self._coerce_value(name, int(bound) if bound == int(bound) else bound)

    def _build_distribution(self, name: str, values: Range) -> distributions.BaseDistribution:
        recipe_value = self.recipe_values[name]
        if values.low is None or values.high is None:
            choices = [self._coerce_value(name, choice) for choice in values.choices]
            distinct_choices = dict.fromkeys(map(json.dumps, [*choices, recipe_value]))
            return distributions.CategoricalDistribution(list(distinct_choices))
        if isinstance(recipe_value, bool) or not isinstance(recipe_value, int | float):
            raise UserError(
                f"search.space: trial 1 takes the recipe's {name}, which is "
                f"{json.dumps(recipe_value)}. Set it to a number, or search it with choices"
            )
        low = self._coerce_bound(name, values.low)
        high = self._coerce_bound(name, values.high)
        if isinstance(low, int) and isinstance(high, int):
            return distributions.IntDistribution(low, high, values.log)
        return distributions.FloatDistribution(low, high, values.log)


def _validate_key(settings: Settings, key: str) -> None:
    parts = key.split(".")
    allowed_sections = _SEARCHABLE_SECTIONS
    if parts[0] == "sensors" and len(parts) > 2:
        parts = parts[2:]
        allowed_sections = set(PER_SENSOR)
    elif parts[0] == "sides":
        parts = ["sides", "NAME", *parts[2:]]
    name = ".".join(parts)
    if name not in (*list_known_keys(), *_STAGE_RATIOS) and not name.startswith(f"{_OMEGA}."):
        suggestion = find_nearest_key(name)
        raise UserError(f"search.space: unknown key {key!r}. Did you mean {suggestion!r}?")
    if parts[0] not in allowed_sections - settings.foreign_keys or name in _FIXED_KEYS:
        raise UserError(f"search.space: {key} cannot be searched. Remove it from search.space")
