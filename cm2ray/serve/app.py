"""The ASGI application of one replica. It does not import Ray."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from http import HTTPStatus
from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from cm2ray.errors import UserError
from cm2ray.inference.inputs import CheckedSample, list_option_names
from cm2ray.inference.prediction import Prediction
from cm2ray.inference.recognizer import Recognizer
from cm2ray.serve.access import create_token_check, require_local_caller
from cm2ray.serve.forms import Form, FormFields, receive_form
from cm2ray.serve.inspection import DurationLimitError
from cm2ray.serve.metrics import RequestMetrics
from cm2ray.serve.monitoring import MonitoringMiddleware
from cm2ray.serve.openapi import EVENTS_SCHEMA, PREDICTION_SCHEMA, describe_operation
from cm2ray.serve.settings import RETRY_AFTER_SECONDS, ServeSettings
from cm2ray.serve.uploads import WINDOW_OPTIONS, UploadReader

SamplePredictor = Callable[[CheckedSample], Awaitable[Prediction | Exception]]


class UploadEndpoints:
    """``predict_sample`` adds a sample to the next batch, and waits for its result."""

    def __init__(
        self, recognizer: Recognizer, settings: ServeSettings, predict_sample: SamplePredictor
    ) -> None:
        sensors = recognizer.model.modalities
        options = list_option_names(recognizer.model)
        self.clip_fields = FormFields(sensors, options)
        self.recording_fields = FormFields(sensors, [*options, *WINDOW_OPTIONS])
        self._settings = settings
        self._reader = UploadReader(recognizer, settings)
        self._predict_sample = predict_sample
        self._request_slots = asyncio.Semaphore(settings.max_requests)
        self._clip_pool = ThreadPoolExecutor(settings.threads, "clip")
        # A recording has its own thread, so that clips do not queue behind it.
        self._recording_pool = ThreadPoolExecutor(1, "recording")

    async def predict(self, request: Request) -> Response:
        """Recognize one clip from any of the sensors, as `cm2ray predict --json` does."""
        async with self._admit_request(request, self.clip_fields) as form:
            sample = await asyncio.wrap_future(self._clip_pool.submit(self._reader.read_clip, form))
            result = await self._predict_sample(sample)
            if isinstance(result, Exception):
                raise result
        return _build_response(result.as_json())

    async def find_events(self, request: Request) -> Response:
        """Find the events in a recording, as `cm2ray predict --events --json` does."""
        async with self._admit_request(request, self.recording_fields) as form:
            future = self._recording_pool.submit(self._reader.find_events, form)
            events = await asyncio.wrap_future(future)
        response = _build_response(events.as_json())
        if events.notes:
            response.headers["Cm2ray-Notes"] = json.dumps(events.notes)
        return response

    @asynccontextmanager
    async def _admit_request(self, request: Request, fields: FormFields) -> AsyncIterator[Form]:
        """Receive the form unless the replica is full, and give the client's errors a status."""
        if self._request_slots.locked():
            raise HTTPException(
                HTTPStatus.SERVICE_UNAVAILABLE,
                "The server is overloaded. Retry later",
                {"Retry-After": str(RETRY_AFTER_SECONDS)},
            )
        max_megabytes = self._settings.max_megabytes
        try:
            async with self._request_slots, receive_form(request, fields, max_megabytes) as form:
                yield form
        except DurationLimitError as error:
            raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, str(error)) from None
        except UserError as error:
            raise HTTPException(HTTPStatus.UNPROCESSABLE_CONTENT, str(error)) from None


def _build_response(content: dict[str, object]) -> Response:
    return Response(json.dumps(content), media_type="application/json")


def create_app(
    endpoints: UploadEndpoints, metrics: RequestMetrics, token_digest: bytes | None
) -> FastAPI:
    """Without ``token_digest``, the application must be reachable only on loopback."""
    if token_digest:
        app_checks, router_checks = [], [Depends(create_token_check(token_digest))]
    else:
        app_checks, router_checks = [Depends(require_local_caller)], []
    # Without `openapi_url` there are also no documentation pages, which load scripts from a CDN.
    app = FastAPI(
        title="cm2ray",
        version=version("cm2ray"),
        openapi_url=None,
        dependencies=app_checks,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.add_middleware(MonitoringMiddleware, metrics=metrics)
    router = APIRouter(dependencies=router_checks)

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        """Succeeds if a replica has loaded the model."""
        return {"status": "ok"}

    @router.get("/metrics", response_class=Response)
    async def get_metrics() -> Response:
        """The totals of all replicas, in Prometheus' text format."""
        return Response(await metrics.render_text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/openapi.json", include_in_schema=False)
    async def get_openapi() -> Response:
        return _build_response(app.openapi())

    predict_operation = describe_operation(endpoints.clip_fields, PREDICTION_SCHEMA)
    events_operation = describe_operation(endpoints.recording_fields, EVENTS_SCHEMA)
    router.post("/predict", openapi_extra=predict_operation)(endpoints.predict)
    router.post("/events", openapi_extra=events_operation)(endpoints.find_events)
    app.include_router(router)
    return app
