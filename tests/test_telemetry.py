import os
import subprocess
import sys


def test_importing_cm2ray_disables_hub_telemetry():
    environment = {
        name: value
        for name, value in os.environ.items()
        if "TELEMETRY" not in name and name != "DO_NOT_TRACK"
    }
    code = "import cm2ray, huggingface_hub.constants as c; assert c.HF_HUB_DISABLE_TELEMETRY"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
