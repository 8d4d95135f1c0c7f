"""pytorchvideo's model hub, imported so that it works on a torch without ``torch.jit.script``.

pytorchvideo imports fvcore, which scripts two focal losses at import time. cm2ray uses neither
loss, so an identity function replaces ``torch.jit.script`` for the duration of the import.
"""

from importlib import import_module
from types import ModuleType

import torch


def import_hub() -> ModuleType:
    """Import and return ``pytorchvideo.models.hub``."""
    jit_namespace = vars(torch.jit)
    needs_placeholder = "script" not in jit_namespace
    if needs_placeholder:
        jit_namespace["script"] = lambda function: function
    try:
        return import_module("pytorchvideo.models.hub")
    finally:
        if needs_placeholder:
            del jit_namespace["script"]
