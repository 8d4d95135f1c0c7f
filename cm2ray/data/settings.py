"""The settings of a task and of CM3T's side modalities."""

from dataclasses import dataclass
from typing import Literal

from cm2ray.data.timing import Gaps, validate_window_lengths
from cm2ray.errors import require
from cm2ray.signals.kinds import AUDIO_NAME_PATTERN, has_name_token

SideKind = Literal["audio", "flow", "text", "array"]
TaskKind = Literal["single_label", "verb_noun", "multi_label", "regression"]

_NAME_PATTERNS: dict[SideKind, str] = {
    "audio": AUDIO_NAME_PATTERN,
    "flow": "flow",
    "text": "text|transcripts?|subtitles?|captions?|srt",
}
_EXTRACTORS = {
    "audio": "hf://openai/whisper-tiny",
    "flow": "hf://timm/resnet18.a1_in1k",
    "text": "hf://sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "array": "",
}


@dataclass(frozen=True)
class SideSettings:
    """A side modality of CM3T."""

    kind: SideKind | None = None
    """What the side's column holds. By default, the side's name decides."""
    weights: str | None = None
    """The network that makes the features: a ``transformers`` model of 16 kHz audio or of text, or
    a ResNet-18 for flow. Each kind has a default."""
    steps: int = 32
    """The number of feature vectors that are stored for a clip."""
    stages: tuple[int, ...] = (1, 2, 3, 4)
    """The stages of the Swin, from 1 to 4, that attend to this side."""
    flow: Literal["dis", "tvl1"] = "dis"
    """The algorithm for optical flow. ``tvl1`` is much slower than ``dis``."""

    def __post_init__(self) -> None:
        require(2 <= self.steps <= 1024, f"steps must be from 2 to 1024, not {self.steps}")
        require(
            self.stages and set(self.stages) <= {1, 2, 3, 4},
            f"stages must be some of 1 to 4, not {list(self.stages)}",
        )

    def infer_kind(self, name: str) -> SideKind:
        if self.kind:
            return self.kind
        for kind, pattern in _NAME_PATTERNS.items():
            if has_name_token(name, pattern):
                return kind
        return "array"

    def get_weights_source(self, name: str) -> str:
        kind = self.infer_kind(name)
        return "" if kind == "array" else self.weights or _EXTRACTORS[kind]


@dataclass(frozen=True)
class AnnotationSettings:
    """How uncut recordings are read. ``None`` takes the base's value, or else chooses one."""

    gaps: Gaps | None = None
    """What the time between annotations is. By default it is the class ``background``, which gives
    no event. With ``ignore``, it is neither learned nor evaluated. Later sensors must keep the
    model's choice."""
    tier: str = ""
    """The tier or observation to read from annotation files that have several."""
    window: float | None = None
    """The seconds that the model sees at once. By default, this is the median event of the shortest
    class, from 0.5 to 4 s. With ``base``, it must be the base's."""
    step: float | None = None
    """The seconds between windows. By default, this is a fifth of the window, or a third if
    ``train`` has no annotations."""

    def __post_init__(self) -> None:
        validate_window_lengths(self.window, self.step)


@dataclass(frozen=True)
class TaskSettings:
    """What a CM3T model predicts."""

    kind: TaskKind = "single_label"
    """The kind of prediction."""
    columns: tuple[str, ...] = ("label",)
    """The manifest's columns that hold the targets."""
    by_subject: Literal["median", "mean"] | None = None
    """Evaluate a regression on one prediction for each subject, merged in this way."""

    def __post_init__(self) -> None:
        count = {"single_label": 1, "verb_noun": 2}.get(self.kind, max(len(self.columns), 1))
        require(
            len(set(self.columns)) == len(self.columns) == count,
            f"{self.kind} needs {count} distinct name(s) in columns, not {list(self.columns)}",
        )
        require(not self.by_subject or self.kind == "regression", "by_subject is for regression")
