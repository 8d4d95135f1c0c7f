"""A replica's client of the ``Metrics`` actor."""

import asyncio
from contextlib import suppress
from http import HTTPStatus

from fastapi import HTTPException
from ray import serve
from ray.exceptions import RayActorError

METRICS_ACTOR_NAME = "metrics"

# An actor call takes milliseconds of CPU time, which is too much to spend on each request.
_FLUSH_SECONDS = 0.2


class RemoteMetrics:
    """Buffers the records. The actor's lookup raises ``ValueError`` while Serve replaces it."""

    def __init__(self) -> None:
        self._requests: list[tuple[str, int, float]] = []
        self._batch_sizes: list[int] = []

    def record_request(self, route: str, status: int, seconds: float) -> None:
        if not self._requests:
            asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self._flush_records)
        self._requests.append((route, status, seconds))

    def record_batch(self, size: int) -> None:
        """The size is sent when the batch's requests are."""
        self._batch_sizes.append(size)

    async def render_text(self) -> bytes:
        self._flush_records()
        try:
            return await serve.get_deployment_actor(METRICS_ACTOR_NAME).render_text.remote()
        except ValueError, RayActorError:
            raise HTTPException(
                HTTPStatus.SERVICE_UNAVAILABLE, "The metrics actor is restarting"
            ) from None

    def _flush_records(self) -> None:
        with suppress(ValueError):
            actor = serve.get_deployment_actor(METRICS_ACTOR_NAME)
            actor.record_buffered.remote(self._requests, self._batch_sizes)
        self._requests = []
        self._batch_sizes = []
