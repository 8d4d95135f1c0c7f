"""The server's Prometheus metrics."""

from collections.abc import Iterable
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

_SECONDS_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32)


class RequestMetrics(Protocol):
    """What the ASGI application needs of ``Metrics``, which may be in another process."""

    def record_request(self, route: str, status: int, seconds: float) -> None: ...

    async def render_text(self) -> bytes: ...


class Metrics:
    """One instance counts for all replicas, in an actor that outlives each of them."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._requests = Counter(
            "cm2ray_requests", "Finished requests.", ["route", "status"], registry=self._registry
        )
        self._durations = Histogram(
            "cm2ray_request_duration_seconds",
            "The time of a request in its replica.",
            ["route"],
            buckets=_SECONDS_BUCKETS,
            registry=self._registry,
        )
        self._batch_sizes = Histogram(
            "cm2ray_batch_size",
            "The number of clips in a batch.",
            buckets=_BATCH_SIZE_BUCKETS,
            registry=self._registry,
        )

    def record_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._durations.labels(route).observe(seconds)

    def record_buffered(
        self, requests: Iterable[tuple[str, int, float]], batch_sizes: Iterable[int]
    ) -> None:
        """Each of ``requests`` holds the arguments of ``record_request``."""
        for route, status, seconds in requests:
            self.record_request(route, status, seconds)
        for size in batch_sizes:
            self._batch_sizes.observe(size)

    async def render_text(self) -> bytes:
        return generate_latest(self._registry)
