"""The server's settings. The command line imports this module, so it loads no large library."""

import math
from dataclasses import dataclass

from cm2ray.errors import UserError

TOKEN_VARIABLE = "CM2RAY_SERVE_TOKEN"
RETRY_AFTER_SECONDS = 1

_POSITIVE_FIELDS = (
    "replicas",
    "threads",
    "max_megabytes",
    "max_clip_seconds",
    "max_recording_seconds",
    "max_requests",
)


@dataclass(frozen=True)
class ServeSettings:
    """The options of ``cm2ray serve``, which are also the ``args`` of a Serve config.

    ``threads`` and ``max_requests`` apply to each replica. ``None`` follows the cluster's size.
    """

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    model: str
    replicas: int | None = None
    threads: int | None = None
    device: str = "auto"
    max_megabytes: float = 100
    max_clip_seconds: float = 60
    max_recording_seconds: float = 600
    max_requests: int = 32

    def __post_init__(self) -> None:
        if self.device not in ("auto", "cpu", "gpu"):
            raise UserError(f"device must be auto, cpu or gpu, not {self.device!r}")
        for name in _POSITIVE_FIELDS:
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise UserError(f"{name} must be a number above 0, not {value}")
