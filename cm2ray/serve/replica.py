"""One copy of the model in Ray Serve."""

# `serve.batch` reads a signature, which would evaluate names that are imported only for typing.
from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from fastapi import FastAPI
from ray import serve

from cm2ray.runtime.ray_internals import bind_replica_to_node_address
from cm2ray.serve.remote_metrics import RemoteMetrics
from cm2ray.serve.settings import ServeSettings

if TYPE_CHECKING:
    from cm2ray.inference.inputs import CheckedSample
    from cm2ray.inference.prediction import Prediction


class Replica:
    """The driver imports this class, so only its methods import the model's libraries."""

    def __init__(self, settings: ServeSettings, token_digest: bytes | None) -> None:
        from cm2ray.inference.recognizer import Recognizer

        bind_replica_to_node_address()
        device = "cpu" if settings.device == "cpu" else None
        self._recognizer = Recognizer.load(settings.model, device=device)
        self._settings = settings
        self._token_digest = token_digest
        self._metrics = RemoteMetrics()
        self._model_pool = ThreadPoolExecutor(1, "model")
        self._predict_in_batch.set_max_batch_size(self._recognizer.model.batch_size)

    def __serve_build_asgi_app__(self) -> FastAPI:
        from cm2ray.serve.app import UploadEndpoints, create_app

        endpoints = UploadEndpoints(self._recognizer, self._settings, self._predict_in_batch)
        return create_app(endpoints, self._metrics, self._token_digest)

    # No request waits for others: a batch holds what was decoded while the previous batch ran.
    @serve.batch(batch_wait_timeout_s=0)
    async def _predict_in_batch(self, samples: list[CheckedSample]) -> list[Prediction | Exception]:
        from cm2ray.serve.batches import predict_with_isolation

        self._metrics.record_batch(len(samples))
        future = self._model_pool.submit(predict_with_isolation, self._recognizer, samples)
        return list(await asyncio.wrap_future(future))
