"""Settings and specs of Video Swin and of CM3T's plug-ins. This module imports no torch."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from cm2ray.errors import require

NUM_STAGES = 4
_HEAD_WIDTH = 32
_VARIANTS = {"t": (96, (2, 2, 6, 2)), "s": (96, (2, 2, 18, 2)), "b": (128, (2, 2, 18, 2))}

Window = tuple[int, int, int]


class LayerPosition(NamedTuple):
    """Both values count from 0."""

    stage: int
    index_in_stage: int


@dataclass(frozen=True)
class SwinArchitecture:
    """``width`` is the first stage's, and doubles in each stage. The defaults are Swin-B's."""

    width: int = 128
    depths: tuple[int, ...] = (2, 2, 18, 2)
    heads: tuple[int, ...] = (4, 8, 16, 32)
    window: Window = (8, 7, 7)

    @property
    def feature_width(self) -> int:
        return self.get_stage_width(len(self.depths) - 1)

    @property
    def layers(self) -> list[LayerPosition]:
        return [
            LayerPosition(stage, index)
            for stage, depth in enumerate(self.depths)
            for index in range(depth)
        ]

    def get_stage_width(self, stage: int) -> int:
        return self.width * 2**stage


@dataclass(frozen=True)
class BackboneSettings:
    """CM3T's Video Swin."""

    weights: str = "hf://microsoft/swin-tiny-patch4-window7-224"
    """An official, mmaction2 or torchvision Video Swin, a 2-D Swin to inflate, or ``random``."""
    tuning: Literal["adapters", "head", "full"] = "adapters"
    """What trains. ``head`` and ``full`` use neither adapters nor prefixes."""
    variant: Literal["t", "s", "b"] = "t"
    """The size of a Swin with random weights."""
    width: int | None = None
    """The first stage's width in a Swin with random weights. By default, it is the variant's."""
    window: Window | None = None
    """The attention window in steps, rows and columns. By default, it comes from the weights. It is
    ``[8, 7, 7]`` for random ones, and ``[inflated_frames, 7, 7]`` for a 2-D Swin."""
    inflated_frames: int = 8
    """The steps of two frames in an inflated 2-D Swin's window. At 1, attention does not mix the
    steps."""
    motion_stages: tuple[int, ...] = ()
    """The stages, from 1 to 4, that the motion head reads. ``[]`` omits that head."""
    motion_grid: int = 7
    """The motion head takes each step's tokens as this many cells across and down."""
    lr_share: float = 0.05
    """Under ``full`` tuning, the backbone's fraction of ``train.lr``."""
    drop_path: float = 0.0
    """The drop path probability in the last layer."""
    head_dropout: float = 0.5
    """The dropout probability before the head."""

    def __post_init__(self) -> None:
        require(
            self.width is None or (self.width > 0 and self.width % 4 == 0),
            f"width must be a multiple of 4, not {self.width}",
        )
        require(min(self.window or (1,)) > 0, f"window must be above 0, not {self.window}")
        for name in ("inflated_frames", "motion_grid"):
            value = getattr(self, name)
            require(1 <= value <= 32, f"{name} must be from 1 to 32, not {value}")
        stages = list(self.motion_stages)
        require(
            len(set(stages)) == len(stages) and all(1 <= stage <= NUM_STAGES for stage in stages),
            f"motion_stages must be distinct numbers from 1 to {NUM_STAGES}, not {stages}",
        )
        require(0 < self.lr_share <= 1, f"lr_share must be in (0, 1], not {self.lr_share}")
        for name in ("drop_path", "head_dropout"):
            value = getattr(self, name)
            require(0 <= value < 1, f"{name} must be in [0, 1), not {value}")

    @property
    def random_architecture(self) -> SwinArchitecture:
        width, depths = _VARIANTS[self.variant]
        width = self.width or width
        first_stage_heads = width // _HEAD_WIDTH if width % _HEAD_WIDTH == 0 else 1
        heads = tuple(first_stage_heads * 2**stage for stage in range(NUM_STAGES))
        return SwinArchitecture(width, depths, heads, self.window or SwinArchitecture.window)


@dataclass(frozen=True)
class AdapterSettings:
    ratio: float | tuple[float, float, float, float] = 0.25
    """The bottleneck's fraction of the layer's width: one number, or one for each stage."""
    heads: int = 4
    """The parts into which an adapter splits the channels. 1 is an ordinary parallel adapter."""
    sites: Literal["both", "mlp"] = "both"
    """Whether adapters stand beside both the attention and the MLP, or beside the MLP alone."""
    scale: Literal["trained"] | float = "trained"
    """The factor of an adapter's output, which is either learned or fixed."""
    activation: Literal["relu", "gelu"] = "relu"
    """The activation in the bottleneck."""

    def __post_init__(self) -> None:
        ratios = map(self.get_ratio, range(NUM_STAGES))
        require(
            all(0 < ratio <= 1 for ratio in ratios), f"ratio must be in (0, 1], not {self.ratio}"
        )
        require(self.heads >= 1, f"heads must be at least 1, not {self.heads}")
        require(self.scale != 0, "scale must not be 0, or adapters would learn nothing")

    def get_ratio(self, stage: int) -> float:
        return self.ratio[stage] if isinstance(self.ratio, tuple) else self.ratio


@dataclass(frozen=True)
class PrefixSettings:
    length: Literal["auto"] | int = "auto"
    """The number of prefixes. ``auto`` is an eighth of the width, up to 64. 0 turns them off."""
    offset: float = 0.0
    """This is added to the prefixes' logits. At -4, new prefixes barely disturb the backbone."""
    activation: Literal["relu", "tanh"] = "relu"
    """The activation in the network that makes the prefixes."""

    def __post_init__(self) -> None:
        require(
            self.length == "auto" or 0 <= self.length <= 1024,
            f"length must be 'auto' or 0 to 1024, not {self.length}",
        )

    def get_length(self, width: int) -> int:
        return max(min(64, width // 8), 1) if self.length == "auto" else self.length


@dataclass(frozen=True)
class CrossSettings:
    kernel: Literal["performer", "softmax"] = "performer"
    """How the cross-attention is computed."""
    late_fusion: bool = True
    """In the last layer, the side gives the values as well as the keys."""
    dropout: float = 0.1
    """The probability that training hides a clip's side, so that the model works without it."""

    def __post_init__(self) -> None:
        require(0 <= self.dropout < 1, f"dropout must be in [0, 1), not {self.dropout}")


@dataclass(frozen=True)
class SideSpec:
    """One side modality's plug-ins. ``stages`` count from 1.

    ``carried`` plug-ins were trained on other data, stay frozen, and get small extra adapters.
    """

    steps: int
    width: int
    stages: tuple[int, ...]
    kernel: Literal["performer", "softmax"]
    late_fusion: bool
    carried: bool = False

    def get_layer_indices(self, architecture: SwinArchitecture) -> list[int]:
        """The first two and the last two layers of each stage in ``stages``."""
        indices = []
        for index, (stage, index_in_stage) in enumerate(architecture.layers):
            is_outer_layer = index_in_stage < 2 or index_in_stage >= architecture.depths[stage] - 2
            if stage + 1 in self.stages and is_outer_layer:
                indices.append(index)
        return indices


@dataclass(frozen=True)
class MotionHeadSpec:
    """The head reads ``steps`` maps of ``grid`` by ``grid`` cells from each of ``stages``."""

    stages: tuple[int, ...]
    grid: int
    steps: int


@dataclass(frozen=True)
class AdaptedSpec:
    """All that is needed to build the video's part of a CM3T model before loading its weights."""

    architecture: SwinArchitecture
    adapters: AdapterSettings | None
    prefix: PrefixSettings | None
    num_outputs: int
    motion_head: MotionHeadSpec | None = None
