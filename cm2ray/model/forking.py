"""Keeping torch usable in a process that was forked after a prediction."""

import os
from functools import cache, partial

import torch


@cache
def register_fork_handler() -> None:
    """Limit torch to one thread in every child that this process forks from now on.

    A child inherits OpenMP's thread pool without its threads, so its first parallel region would
    wait for them indefinitely. With one thread, torch enters no parallel region.
    """
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
