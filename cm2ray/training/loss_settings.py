"""The weights of CM²-Net's loss (Eq. 10 and 12)."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cm2ray.errors import require

# The temperature of both the teachers' and the student's scores in score transfer.
TRANSFER_TAU = 0.1


@dataclass(frozen=True)
class LossSettings:
    lambda_: float = field(default=0.5, metadata={"alias": "lambda"})
    """λ, the weight of the text loss against the class loss."""
    epsilon: float = 0.5
    """ε, the weight of the prompts. 0 turns them off."""
    omega: dict[str, float] = field(default_factory=dict)
    """ω by earlier sensor, as in ``loss.omega.rgb=0.8``. By default, all have an equal fraction."""
    tau: float = 1.0
    """τ, the temperature of the class loss."""
    transfer: float = 1.0
    """The weight of the teachers' scores, on clips without a label."""
    smoothing: float = 0.0
    """Label smoothing, in the class loss and on the teachers' scores."""

    def __post_init__(self) -> None:
        require(0 <= self.lambda_ <= 1, f"lambda must be from 0 to 1, not {self.lambda_}")
        require(self.epsilon >= 0, f"epsilon must be 0 or more, not {self.epsilon}")
        require(self.transfer >= 0, f"transfer must be 0 or more, not {self.transfer}")
        require(0 <= self.smoothing < 1, f"smoothing must be in [0, 1), not {self.smoothing}")
        require(self.tau > 0, f"tau must be above 0, not {self.tau}")
        require(
            all(value >= 0 for value in self.omega.values()),
            f"omega must be 0 or more, not {self.omega}",
        )

    def get_prompt_weights(self, earlier: Sequence[str]) -> dict[str, float]:
        """ε times ω for each earlier sensor whose weight is not 0."""
        weights = {name: self.epsilon * self.omega.get(name, 1 / len(earlier)) for name in earlier}
        return {name: weight for name, weight in weights.items() if weight}


@dataclass(frozen=True)
class Objective:
    """The loss of one stage. It holds only the values that the stage uses."""

    text_weight: float
    tau: float
    prompt_weights: tuple[float, ...] = ()
    transfer_weight: float = 0.0
    # The weight of the student's scores in the distillation target.
    own_share: float = 0.0
    smoothing: float = 0.0
