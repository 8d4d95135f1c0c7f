"""The middleware that counts each request, and hides unexpected errors from the client."""

import logging
import time
from dataclasses import dataclass
from http import HTTPStatus

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cm2ray.serve.metrics import RequestMetrics

# The conventional status of a request whose client disconnected before the response.
_CLIENT_CLOSED_REQUEST = 499
_log = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class MonitoringMiddleware:
    app: ASGIApp
    metrics: RequestMetrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        start_time = time.monotonic()
        status = _CLIENT_CLOSED_REQUEST

        async def send_message(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = int(message["status"])
            await send(message)

        try:
            await self.app(scope, receive, send_message)
        except Exception:
            _log.exception("A request failed")
            content = {"detail": "The server failed. Its log has the cause"}
            response = JSONResponse(content, HTTPStatus.INTERNAL_SERVER_ERROR)
            await response(scope, receive, send_message)
        finally:
            # A label for each unknown path would let a client fill the server's memory.
            route = scope["route"].path if "route" in scope else "other"
            self.metrics.record_request(route, status, time.monotonic() - start_time)
