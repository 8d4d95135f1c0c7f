"""Settings, specs and architectures of encoders. This module imports no torch."""

from dataclasses import dataclass, field
from typing import Any, Literal

from cm2ray.errors import require
from cm2ray.networks.plugin_settings import AdapterSettings
from cm2ray.networks.transformers_families import FAMILIES

TEMPORAL_FEATURE_WIDTH = 384


@dataclass(frozen=True)
class Architecture:
    """A UniFormerV2. The defaults are B/16 as released for Kinetics.

    The last ``global_blocks`` local blocks each feed a global one. ``local_units`` is the number
    of LMHRA units in a local block. Without ``balance`` the feature is the global query alone.
    """

    width: int = 768
    depth: int = 12
    heads: int = 12
    patch: int = 16
    size: int = 224
    global_blocks: int = 4
    local_units: int = 0
    local_width: int = 512
    downsample: bool = False
    balance: bool = True
    pixel_mean: tuple[float, float, float] = (0.45, 0.45, 0.45)
    pixel_std: tuple[float, float, float] = (0.225, 0.225, 0.225)
    type: Literal["uniformerv2"] = "uniformerv2"

    @property
    def num_patches(self) -> int:
        return (self.size // self.patch) ** 2


@dataclass(frozen=True)
class ConvArchitecture:
    """X3D (XS, S and M differ only in their input) or I3D on ResNet-50, at any input size."""

    type: Literal["x3d", "i3d"]
    pixel_mean: tuple[float, float, float] = (0.45, 0.45, 0.45)
    pixel_std: tuple[float, float, float] = (0.225, 0.225, 0.225)

    @property
    def width(self) -> int:
        return {"x3d": 432, "i3d": 2048}[self.type]


@dataclass(frozen=True)
class SeriesArchitecture:
    """The 1-D encoder of tables and audio. Training rotates the channels of each of ``vectors``.

    If ``is_spectrum``, neighboring channels are neighboring frequencies.
    """

    channel_count: int
    vectors: tuple[tuple[int, ...], ...] = ()
    is_spectrum: bool = False
    type: Literal["series"] = "series"

    @property
    def width(self) -> int:
        return TEMPORAL_FEATURE_WIDTH


@dataclass(frozen=True)
class TransformersArchitecture:
    """A vision model of ``transformers``, with the content of its ``config.json``.

    It gives one map of tokens for every ``tubelet`` frames, which is averaged to ``grid`` by
    ``grid`` cells.
    """

    config: dict[str, Any] = field(hash=False)
    width: int
    tubelet: int
    grid: int
    pixel_mean: tuple[float, float, float]
    pixel_std: tuple[float, float, float]
    type: Literal["transformers"] = "transformers"


@dataclass(frozen=True)
class CompactArchitecture:
    """The small video encoder, on crops of ``crop_size`` pixels. Its weights fit any bit depth."""

    crop_size: int
    is_16_bit: bool = False
    type: Literal["compact"] = "compact"

    @property
    def width(self) -> int:
        return TEMPORAL_FEATURE_WIDTH


ScratchArchitecture = CompactArchitecture | SeriesArchitecture
AnyArchitecture = Architecture | ConvArchitecture | TransformersArchitecture | ScratchArchitecture


@dataclass(frozen=True)
class Regularization:
    """Drop probabilities. Drop path rises from 0 in the first block to its value in the last."""

    readout: float = 0.5
    """The dropout probability in the motion readout."""
    global_mlp: float = 0.5
    """The dropout probability in the global blocks' MLP."""
    local_path: float = 0.0
    """The drop path probability in the last local block."""
    global_path: float = 0.0
    """The drop path probability in the last global block."""

    def __post_init__(self) -> None:
        for name, drop_probability in vars(self).items():
            require(0 <= drop_probability < 1, f"{name} must be in [0, 1), not {drop_probability}")


@dataclass(frozen=True)
class EncoderSpec:
    """All that is needed to build a sensor's network before loading its weights.

    ``kept_patches`` is how many patches of each frame after the first go through the backbone;
    ``None`` is all of them.
    """

    architecture: AnyArchitecture
    frames: int
    kept_patches: int | None
    motion_readout: bool
    embedding_width: int = 256
    adapters: AdapterSettings | None = None

    @property
    def feature_width(self) -> int:
        return self.architecture.width

    @property
    def num_steps(self) -> int:
        if isinstance(self.architecture, Architecture) and self.architecture.downsample:
            return self.frames // 2
        if isinstance(self.architecture, TransformersArchitecture):
            return self.frames // self.architecture.tubelet
        return self.frames

    @property
    def step_width(self) -> int:
        """What the motion readout takes of each step: a grid of tokens, or else two tokens."""
        if isinstance(self.architecture, TransformersArchitecture):
            return self.architecture.grid**2 * self.feature_width
        return 2 * self.feature_width

    @property
    def encodes_frames_separately(self) -> bool:
        """Whether what the backbone computes for a frame is independent of the other frames."""
        architecture = self.architecture
        if isinstance(architecture, TransformersArchitecture):
            family = FAMILIES[architecture.config["model_type"]]
            return not (family.takes_clips or family.has_fixed_frames)
        if not isinstance(architecture, Architecture) or self.kept_patches is not None:
            return False
        return not (
            architecture.global_blocks or architecture.local_units or architecture.downsample
        )

    @property
    def detects_rest(self) -> bool:
        return isinstance(self.architecture, ScratchArchitecture)

    @property
    def backbone_width(self) -> int:
        """The pooled feature's width, plus what the rest detector or the motion readout adds."""
        if self.detects_rest:
            return self.feature_width + 1
        if self.motion_readout:
            return self.feature_width + self.num_steps * self.step_width
        return self.feature_width


@dataclass(frozen=True)
class EncoderSettings:
    """The user's choices. Sizes left at ``None`` come from the weights."""

    type: Literal["uniformerv2", "x3d", "i3d", "transformers", "compact", "series"] = "uniformerv2"
    """A camera's network. A new type inherits none of the recipe's other ``encoder`` keys. Tables
    and audio always get ``series``."""
    weights: str = ""
    """``clip``, ``random``, a file, a directory or a name on the Hub. UniFormerV2 starts from
    ``clip``. The compact encoder, X3D and I3D start from ``random``."""
    start_from: str | None = "auto"
    """An earlier sensor whose weights the later ones start from, or ``null``. ``auto`` does so only
    on a frozen backbone, if some clips have no label."""
    tuning: Literal["full", "adapters", "frozen"] | None = None
    """``full`` trains the entire backbone. ``frozen`` runs it once for each view, and shares it
    among the sensors. ``adapters`` also freezes and shares it, and trains adapters inside. The
    default is ``frozen`` for ``transformers``, and otherwise ``full``."""
    lr_share: float = 0.05
    """Under ``adapters``, the adapters' fraction of ``train.lr``."""
    changed_tokens: Literal["auto"] | float = "auto"
    """The fraction of patches that UniFormerV2 runs in each frame after the first. It takes those
    that changed most. 1 is the ordinary model."""
    motion_readout: bool = True
    """Add a branch that sees the order of the frames."""
    grid: int | None = None
    """For ``transformers``, the readout takes each frame's tokens as this many cells across and
    down, from 1 to 8. By default, it takes 3."""
    width: int | None = None
    """UniFormerV2's width. It comes from the weights, and is 768 for random ones."""
    depth: int | None = None
    """UniFormerV2's local blocks. The count comes from the weights, and is 12 for random ones."""
    heads: int | None = None
    """UniFormerV2's attention heads. The count is the width over 64, and 12 for random weights."""
    patch: int | None = None
    """UniFormerV2's patch size. It comes from the weights, and is 16 for random ones."""
    global_blocks: int | None = None
    """UniFormerV2's global blocks. From CLIP's weights it gets 4, or none under ``frozen``."""
    local_units: int | None = None
    """The LMHRA units in each of UniFormerV2's blocks, from 0 to 2. From CLIP it gets none."""
    downsample: bool | None = None
    """Halve the frames in UniFormerV2's patch embedding. This rules out changed tokens."""
    dropout: Regularization = field(default_factory=Regularization)

    def __post_init__(self) -> None:
        require(0 < self.lr_share <= 1, f"lr_share must be in (0, 1], not {self.lr_share}")
        fraction = self.changed_tokens
        require(
            fraction == "auto" or 0 < fraction <= 1,
            f"changed_tokens must be 'auto' or a fraction in (0, 1], not {fraction}",
        )
        for name in ("width", "depth", "heads", "patch"):
            value = getattr(self, name)
            require(value is None or value > 0, f"{name} must be above 0, not {value}")
        require(
            (self.global_blocks or 0) >= 0,
            f"global_blocks must be 0 or more, not {self.global_blocks}",
        )
        require(
            self.local_units in (None, 0, 1, 2),
            f"local_units must be 0, 1 or 2, not {self.local_units}",
        )
        if self.tuning is None:
            object.__setattr__(self, "tuning", "frozen" if self.type == "transformers" else "full")
        if self.type == "transformers":
            self._validate_transformers_settings()
            return
        require(self.grid is None, f"grid is for transformers, and type is {self.type}")
        if self.type == "compact":
            self._reject_pretrained_settings()
        is_uniformer = self.type == "uniformerv2"
        if not self.weights:
            object.__setattr__(self, "weights", "clip" if is_uniformer else "random")
        if not is_uniformer:
            self._reject_uniformer_settings()
            # Convolutions over time already encode the order of the frames.
            object.__setattr__(self, "motion_readout", False)
        if self.type == "series":
            require(
                (self.weights, self.tuning) == ("random", "full")
                and self.start_from in (None, "auto"),
                "the encoder of tables and audio takes no weights, tuning or start_from",
            )

    def _reject_pretrained_settings(self) -> None:
        """The recipe ``laptop`` once had a CLIP backbone, so its users may still pass these."""
        is_set = {
            "weights": self.weights not in ("", "random"),
            "tuning": self.tuning != "full",
            "changed_tokens": self.changed_tokens not in ("auto", 1),
            "dropout": self.dropout != Regularization(),
        }
        names = [name for name in is_set if is_set[name]] + list(self.sizes)
        require(
            not names,
            f"the compact encoder trains in full from random weights, and takes no "
            f"{' or '.join(names)}. For CLIP's backbone, use the recipe laptop-clip",
        )

    def _validate_transformers_settings(self) -> None:
        require(
            self.weights not in ("", "clip", "random"),
            "type=transformers needs weights: hf://OWNER/NAME, or a model's directory",
        )
        require(self.grid is None or 1 <= self.grid <= 8, f"grid must be 1 to 8, not {self.grid}")
        self._reject_uniformer_sizes()

    def _reject_uniformer_settings(self) -> None:
        require(self.weights != "clip", f"CLIP has no weights for {self.type}; give a file")
        require(self.tuning != "adapters", f"adapters are for uniformerv2, not {self.type}")
        self._reject_uniformer_sizes()

    def _reject_uniformer_sizes(self) -> None:
        unsupported_names = list(self.sizes)
        if self.changed_tokens not in ("auto", 1):
            unsupported_names.append("changed_tokens")
        first_name = next(iter(unsupported_names), None)
        require(first_name is None, f"{first_name} is for uniformerv2, and type is {self.type}")

    @property
    def sizes(self) -> dict[str, int]:
        """The fields of ``Architecture`` that the user set."""
        names = ("width", "depth", "heads", "patch", "global_blocks", "local_units", "downsample")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


@dataclass(frozen=True)
class TextSettings:
    """How a label becomes a sentence, and the sentence a vector."""

    prefix: str = "A video of a driver"
    """The text before each label. The label's underscores become spaces."""
    descriptions: dict[str, str] = field(default_factory=dict)
    """Text to use instead of a label, by label."""
    centre: bool = True
    """Subtract the mean of the labels' text features."""
    weights: str = "clip"
    """``clip``, or another CLIP that has ``tokenizer.json`` beside its weights."""

    def build_sentence(self, label: str) -> str:
        description = self.descriptions.get(label, label.replace("_", " "))
        return f"{self.prefix} {description}".strip()
