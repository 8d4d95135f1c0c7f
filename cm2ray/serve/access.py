"""Who may call the server: holders of its token or, if it has none, programs on its machine."""

import hashlib
import hmac
import os
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from cm2ray.errors import UserError
from cm2ray.serve.address import is_loopback
from cm2ray.serve.settings import TOKEN_VARIABLE

_Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def _compute_digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def read_token_digest() -> bytes | None:
    """The SHA-256 of the token, if one is set. Ray stores and shows what a replica is given."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token.isascii():
        raise UserError(f"{TOKEN_VARIABLE} must be ASCII, because clients send it in a header")
    return _compute_digest(token) if token else None


def create_token_check(expected_digest: bytes) -> Callable[..., Awaitable[None]]:
    async def require_token(credentials: _Credentials) -> None:
        digest = _compute_digest(credentials.credentials if credentials else "")
        if not hmac.compare_digest(digest, expected_digest):
            raise HTTPException(
                HTTPStatus.UNAUTHORIZED,
                "The token is missing or wrong. Send the header 'Authorization: Bearer TOKEN'",
                {"WWW-Authenticate": "Bearer"},
            )

    return require_token


def _is_loopback_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


async def require_local_caller(request: Request) -> None:
    """Reject the requests that another site's page makes a local browser send.

    ``Host`` reveals DNS rebinding, and ``Origin`` reveals a cross-site form.
    """
    host_url = f"//{request.headers.get('host', '')}"
    origin_url = request.headers.get("origin", host_url)
    if not (_is_loopback_url(host_url) and _is_loopback_url(origin_url)):
        raise HTTPException(
            HTTPStatus.FORBIDDEN,
            "The headers Host and Origin must name localhost or a loopback address. "
            f"To allow others, start the server with {TOKEN_VARIABLE}",
        )
