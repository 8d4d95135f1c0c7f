"""A run's validated settings, and those of each of its sensors."""

from collections.abc import Iterable

from pydantic import (
    PrivateAttr,
)

from cm2ray.config.messages import convert_validation_errors
from cm2ray.config.recipes import read_encoder_defaults
from cm2ray.config.schema import PER_SENSOR, SettingsSchema
from cm2ray.config.trees import Tree, apply_changes, merge_trees, select_keys
from cm2ray.data.settings import SideSettings
from cm2ray.errors import UserError
from cm2ray.networks.plugin_settings import (
    AdapterSettings,
)

_METHOD_KEYS = {
    "cm2net": {
        "encoder",
        "frozen_precision",
        "text",
        "loss",
        "sensors",
        "store_prompts",
        "teacher",
    },
    "cm3t": {"backbone", "prefix", "cross", "sides", "task", "carry"},
}
SERIES_DEFAULTS = {
    "epochs": "auto",
    "clip": {"frames": 64},
    "augment": {"views": 1},
    "encoder": {"type": "series"},
    "loss": {"lambda": 0.0, "tau": 0.1, "smoothing": 0.1},
    "train": {
        "batch_size": 32,
        "group_size": None,
        "steps": 600,
        "max_epochs": 200,
        "lr": 3e-3,
        "new_lr": 1e-4,
        "warmup": 0.1,
        "patience": None,
    },
}
TRAINING_KEYS = ("epochs", "loss", "train")
_CAMERA_KEYS = (*TRAINING_KEYS, "clip", "augment")


class Settings(SettingsSchema):
    # The training settings that the command set on top of its recipe.
    _training_overrides: Tree = PrivateAttr(default={})

    @property
    def foreign_keys(self) -> set[str]:
        """The top-level keys that belong only to other methods."""
        all_keys = {key for keys in _METHOD_KEYS.values() for key in keys}
        return all_keys - _METHOD_KEYS[self.method]

    @property
    def encoder_adapters(self) -> AdapterSettings | None:
        return self.adapters if self.encoder.tuning == "adapters" else None

    def get_side_settings(self, name: str) -> SideSettings:
        return self.sides.get(name, SideSettings())

    def to_tree(self) -> Tree:
        return self.model_dump(mode="json", by_alias=True, exclude=self.foreign_keys)

    def apply_overrides(self, changes: Tree) -> Settings:
        return Settings.model_validate(apply_changes(self.to_tree(), changes))

    def add_series_defaults(self, sensors: Iterable[str]) -> Settings:
        """Give each of ``sensors`` the settings of the 1-D encoder, in its entry of ``sensors``.

        A recipe describes its cameras. The command's own training settings apply to all sensors.
        """
        defaults = merge_trees(SERIES_DEFAULTS, self._training_overrides)
        return self._add_sensor_defaults(dict.fromkeys(sensors, defaults))

    def add_camera_defaults(self, overrides: Tree) -> Settings:
        """Complete each entry of ``sensors`` that changes to or from the compact encoder.

        The command's own ``overrides`` of the clips and of training apply to these sensors too.
        """
        tree = self.to_tree()
        overrides = {key: overrides[key] for key in _CAMERA_KEYS if key in overrides}
        defaults = {
            name: merge_trees(encoder_defaults, overrides)
            for name, entry in self.sensors.items()
            if (encoder_defaults := read_encoder_defaults(tree, entry))
        }
        return self._add_sensor_defaults(defaults) if defaults else self

    def _add_sensor_defaults(self, defaults: dict[str, Tree]) -> Settings:
        entries = {
            name: apply_changes(tree, self.sensors.get(name, {})) for name, tree in defaults.items()
        }
        settings = self.apply_overrides({"sensors": entries})
        validate_sensor_overrides(settings)
        # Parsed values are the same whether they came from here, a command or ``settings.yaml``.
        for name, entry in entries.items():
            entries[name] = select_keys(settings.get_sensor_settings(name).to_tree(), entry)
        return self.apply_overrides({"sensors": entries})

    def get_sensor_settings(self, sensor: str) -> Settings:
        """The settings for one sensor, with its entry in ``sensors`` applied."""
        return self.apply_overrides(self.sensors[sensor]) if sensor in self.sensors else self


def validate_sensor_overrides(settings: Settings) -> None:
    for sensor, overrides in settings.sensors.items():
        prefix = f"sensors.{sensor}: "
        if invalid_keys := overrides.keys() - PER_SENSOR:
            raise UserError(f"{prefix}{min(invalid_keys)!r} is not one of {', '.join(PER_SENSOR)}")
        with convert_validation_errors(prefix):
            settings.get_sensor_settings(sensor)
