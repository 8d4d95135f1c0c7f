import os
import subprocess
import sys

import av
import numpy as np

from cm2ray.data import demo


def test_h264_encoder_uses_no_cpu_specific_code(tmp_path):
    frames = demo.render_clip("moving_up", np.random.default_rng(0))["rgb"]
    previous_level = av.logging.get_level()
    av.logging.set_level(av.logging.INFO)
    try:
        with av.logging.Capture() as records:
            demo.write_video(f"{tmp_path}/clip.mp4", frames, 12, "libx264", "yuv420p")
    finally:
        av.logging.set_level(previous_level)
    assert "using cpu capabilities: none!" in [message.strip() for _, _, message in records]


def test_generated_clips_are_identical_across_processes(tmp_path):
    code = (
        "import sys; from cm2ray.data import demo; demo.generate_dataset(sys.argv[1], {'train': 3})"
    )
    contents = []
    # glibc fills new allocations by this value, which exposes reads of uninitialized memory.
    for fill_value in ("1", "170"):
        directory = tmp_path / fill_value
        environment = os.environ | {"MALLOC_PERTURB_": fill_value}
        subprocess.run([sys.executable, "-c", code, directory], env=environment, check=True)
        clips = directory.glob("*/*")
        contents.append({path.relative_to(directory): path.read_bytes() for path in clips})
    assert len(contents[0]) == 3 * 6 * 3
    assert contents[0] == contents[1]
