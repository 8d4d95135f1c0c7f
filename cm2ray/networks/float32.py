"""IEEE float32 arithmetic for scores and stored features, whatever the caller's torch settings."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# cuDNN convolutions use TF32 by default. `torch.set_float32_matmul_precision` enables TF32 for
# cuBLAS, and bfloat16 for oneDNN.
_BACKENDS: tuple[Any, ...] = (
    torch.backends.cuda.matmul,
    torch.backends.cudnn.conv,  # type: ignore[attr-defined]
    torch.backends.mkldnn.matmul,  # type: ignore[attr-defined]
    torch.backends.mkldnn.conv,  # type: ignore[attr-defined]
)


class _PrecisionOverride:
    """The settings are process-wide, so the last thread to exit restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_count = 0
        self._saved_precisions: list[str] = []

    def __enter__(self) -> None:
        with self._lock:
            if self._active_count == 0:
                self._saved_precisions = [backend.fp32_precision for backend in _BACKENDS]
                for backend in _BACKENDS:
                    backend.fp32_precision = "ieee"
            self._active_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._active_count -= 1
            if self._active_count == 0:
                for backend, precision in zip(_BACKENDS, self._saved_precisions, strict=True):
                    backend.fp32_precision = precision


_override = _PrecisionOverride()


@contextmanager
def use_ieee_float32() -> Iterator[None]:
    """Disable TF32 and autocast within a block or a decorated function."""
    with _override, torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        yield
