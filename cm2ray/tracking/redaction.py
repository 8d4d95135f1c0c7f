"""Removing credentials from text that is shown or sent to a tracker."""

import os
import re

from cm2ray.escaping import redact_uri_credentials

_SECRET_VARIABLE = re.compile(r"(MLFLOW|WANDB|DATABRICKS)_\w*(PASSWORD|TOKEN|KEY|SECRET)")
_MAX_DESCRIPTION_LENGTH = 160


def describe_error(error: BaseException) -> str:
    """One short line on the root cause of ``error``."""
    while cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        error = cause
    text = redact_uri_credentials(str(error))
    for name, value in os.environ.items():
        if value and _SECRET_VARIABLE.fullmatch(name):
            text = text.replace(value, "***")
    return " ".join(text.split())[:_MAX_DESCRIPTION_LENGTH].rstrip(".") or type(error).__name__
