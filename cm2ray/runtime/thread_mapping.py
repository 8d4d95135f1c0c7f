"""``map_batches`` on the driver's threads. Decoding and compressing release the GIL."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, ThreadPoolExecutor, wait
from threading import Event

from rich.console import Console

from cm2ray.report import terminal
from cm2ray.runtime.interface import MapContext, MapOptions, split_items

_SLICES_PER_THREAD = 8
_PROGRESS_SECONDS = 0.5


def map_on_threads[T, R](
    function: Callable[[Sequence[T], MapContext], R],
    items: Sequence[T],
    options: MapOptions,
    thread_count: int,
    console: Console,
) -> Iterator[R]:
    """After an error or an interrupt, each thread stops at its next finished clip."""
    finished_counts: list[int] = []
    is_cancelled = Event()

    def add_progress(count: int) -> None:
        if is_cancelled.is_set():
            raise CancelledError
        finished_counts.append(count)

    context = MapContext("cpu", add_progress)
    executor = ThreadPoolExecutor(thread_count)
    slices = split_items(items, _SLICES_PER_THREAD * thread_count)
    pending = {executor.submit(function, part, context) for part in slices}
    try:
        with terminal.show_progress(console, options.title, "clips") as update_progress:
            while pending:
                finished, pending = wait(pending, _PROGRESS_SECONDS, FIRST_COMPLETED)
                update_progress(sum(finished_counts), options.clip_count)
                yield from (future.result() for future in finished)
    finally:
        is_cancelled.set()
        executor.shutdown(cancel_futures=True)
