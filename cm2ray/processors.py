"""How many cores this process may use, and how its threads share them."""

import math
import os
from contextlib import suppress
from pathlib import Path

# Between parallel regions, OpenMP's threads spin only briefly, and then sleep. Beside another busy
# process, a spinning thread takes the core of the thread that it waits for.
THREAD_VARIABLES = {"GOMP_SPINCOUNT": "500"}

_CGROUP_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")


def count_cores() -> int:
    """The cores of this process's affinity, or fewer under a container's quota."""
    core_count = os.process_cpu_count() or 1
    # Without a quota the file is missing, or has "max" in place of a number.
    with suppress(OSError, ValueError):
        quota, period = map(int, _CGROUP_QUOTA_FILE.read_text().split())
        return min(core_count, math.ceil(quota / period))
    return core_count


def count_threads() -> int:
    """``OMP_NUM_THREADS``, which Ray sets for each of its workers, or else the cores."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return int(requested) if requested.isdecimal() and int(requested) else count_cores()
