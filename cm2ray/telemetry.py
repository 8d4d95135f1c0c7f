"""Turns off the usage reporting that our libraries enable by default."""

import os

_OPT_OUT_VARIABLES = {
    # The Hub client and its Xet downloader report library versions and transfer statistics.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # ONNX Runtime stores a device ID in the home directory and uploads usage events.
    "ORT_DISABLE_TELEMETRY": "1",
    # The optional trackers.
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
}


def disable_telemetry() -> None:
    """Call this before the libraries are imported. A variable that the user has set is kept."""
    for name, value in _OPT_OUT_VARIABLES.items():
        os.environ.setdefault(name, value)
