"""The top-level settings, with their types, defaults and descriptions."""

from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from cm2ray.config.trees import Tree
from cm2ray.data.settings import AnnotationSettings, SideSettings, TaskSettings
from cm2ray.errors import require
from cm2ray.evaluation.settings import AblationSettings, ReportSettings, SearchSettings
from cm2ray.networks.plugin_settings import (
    AdapterSettings,
    BackboneSettings,
    CrossSettings,
    PrefixSettings,
)
from cm2ray.networks.settings import EncoderSettings, TextSettings
from cm2ray.signals.settings import Augmentation, ClipFormat
from cm2ray.signals.table import normalize_column_name
from cm2ray.training.loss_settings import LossSettings
from cm2ray.training.settings import FrozenPrecision, Precision, TrainSettings

PER_SENSOR = ("epochs", "clip", "augment", "encoder", "adapters", "loss", "train")
# These settings say where and how a run is executed and shown. They do not change its model.
EXECUTION_KEYS = {
    "ablate",
    "activation_checkpointing",
    "cache",
    "checkpoint_seconds",
    "compile",
    "decode",
    "device",
    "name",
    "output",
    "report",
    "search",
    "tags",
    "trackers",
    "wait_seconds",
    "workers",
    "zero",
}


class SettingsSchema(BaseModel):
    """The docstring of each field is its entry in the manual's reference."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    method: Literal["cm2net", "cm3t"] = "cm2net"
    """The training method. ``continual`` uses ``cm2net``, and ``adapt`` uses ``cm3t``. ``search``
    and ``ablate`` follow this key."""
    manifest: str
    """The table of clips or recordings. The value ``demo`` generates clips in ``OUTPUT/data``."""
    modalities: list[str] | None = None
    """The sensors, in the order in which they are learned. By default, they are the manifest's
    sensor columns."""
    output: str
    """The directory for the results. It must be new, empty or that of an earlier run."""
    base: str | None = None
    """A finished model to build on. It is only read."""
    teacher: str | None = None
    """A table of another model's predictions, which teaches the rows that have no label."""
    cache: str | None = None
    """The directory for stored clips, features and checkpoints. By default, it is ``OUTPUT/cache``.
    Runs that name the same cache share their work."""
    unreadable: Literal["stop", "exclude"] = "stop"
    """With ``stop``, an unreadable clip ends the run. With ``exclude``, that clip loses the sensor
    and the run continues."""
    epochs: Annotated[int, Field(ge=1)] | Literal["auto"] = 100
    """The epochs of each stage. ``auto`` takes as many as give ``train.steps`` steps, with at least
    10 and at most ``train.max_epochs``."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The seed of the initial weights, the batches and the augmentation."""

    workers: int | None = Field(None, ge=1)
    """The number of training processes. By default, each GPU gets one. Without GPUs, each node gets
    one."""
    zero: int = Field(0, ge=0, le=3)
    """DeepSpeed's ZeRO stage, from 0 to 3. A higher stage takes less memory on each worker."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """Where the networks run. ``auto`` takes GPUs if torch can use them."""
    precision: Literal["auto"] | Precision = "auto"
    """The arithmetic of training. ``auto`` is ``fp32`` on CPUs. On GPUs it is ``bf16``, or ``fp16``
    where they lack bf16."""
    frozen_precision: Literal["auto"] | FrozenPrecision = "auto"
    """The arithmetic of a frozen backbone on the training clips. ``auto`` is ``bf16`` if training
    uses bf16, or if the embedded cluster's CPU has bf16 instructions and ``precision`` is ``auto``.
    Prediction always uses float32."""
    activation_checkpointing: bool = False
    """Compute each block again in the backward pass. This saves memory and takes more time."""
    compile: Literal["auto"] | bool = "auto"
    """Use ``torch.compile`` for UniFormerV2 and Video Swin. ``auto`` compiles long stages on
    GPUs."""
    decode: Literal["auto", "readers", "device"] = "auto"
    """Where training frames are decoded and augmented. ``auto`` means on the ``readers``.
    ``device`` means on the worker's device, and has an effect only with ``clip.jpeg``."""
    checkpoint_seconds: float = Field(300, ge=0)
    """The time between checkpoints within an epoch."""
    wait_seconds: float | None = Field(None, gt=0)
    """The longest wait for CPUs or GPUs. By default, a run waits without limit for busy ones, and
    900 s for those that the cluster lacks."""
    store_prompts: bool = True
    """Compute the earlier sensors' features once, and store them. Otherwise those sensors run at
    every step."""
    calibrate: bool = True
    """If ``val`` has no labels, train a shorter copy to calibrate on held-out training subjects."""
    sync: bool = True
    """Check the clocks of sensors that recorded together, and correct those that are clearly
    wrong."""

    trackers: list[Literal["mlflow", "wandb"]] = []
    """The experiment trackers to log to."""
    name: str | None = None
    """The run's name in the trackers. By default, it is the last part of ``output``."""
    tags: list[str] | dict[str, str] = []
    """The run's tags in the trackers, as a list or as pairs such as ``{team: cabin}``."""

    annotations: AnnotationSettings = AnnotationSettings()
    clip: ClipFormat = ClipFormat()
    augment: Augmentation = Augmentation()
    encoder: EncoderSettings = EncoderSettings()
    text: TextSettings = TextSettings()
    loss: LossSettings = LossSettings()
    train: TrainSettings = TrainSettings()
    sensors: dict[str, Tree] = {}
    """One sensor's own ``epochs``, ``clip``, ``augment``, ``encoder``, ``adapters``, ``loss`` or
    ``train``, as in ``sensors.ir.encoder.type=x3d``."""
    adapters: AdapterSettings = AdapterSettings()

    backbone: BackboneSettings = BackboneSettings()
    prefix: PrefixSettings = PrefixSettings()
    cross: CrossSettings = CrossSettings()
    sides: dict[str, SideSettings] = {}
    """The side modalities by name. Each has the keys of ``sides.NAME``."""
    task: TaskSettings = TaskSettings()
    carry: bool = False
    """Take the trained cross-attention of ``base`` to other data or another task."""

    report: ReportSettings = ReportSettings()
    ablate: AblationSettings = AblationSettings()
    search: SearchSettings = SearchSettings()

    @field_validator("modalities", "trackers", "tags", mode="before")
    @classmethod
    def _split_names(cls, value: object) -> object:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value

    @field_validator("modalities")
    @classmethod
    def _check_names(cls, names: list[str] | None) -> list[str] | None:
        if names is not None:
            require(names and all(names), "must name at least one sensor, and no empty one")
            distinct_names = set(map(normalize_column_name, names))
            require(len(distinct_names) == len(names), "names a sensor twice")
        return names

    @field_validator("search", mode="before")
    @classmethod
    def _check_space(cls, search: object) -> object:
        space = search.get("space") if isinstance(search, dict) else None
        if not isinstance(space, dict):
            return search
        expected_form = "{low: ..., high: ...} or {choices: [...]}"
        for key, values in space.items():
            is_flat = isinstance(values, dict) and not any(
                isinstance(value, dict) for value in values.values()
            )
            require(
                is_flat or values is None,
                f"space takes dotted keys, each with {expected_form}, and {key} has {values}",
            )
        return search

    @model_validator(mode="after")
    def _check_compile(self) -> Self:
        require(self.compile is not True or self.zero < 3, "compile=true needs zero of 0 to 2")
        return self
