"""What every request passes before its body is read: who may ask, and how much they may send."""

import ipaddress
import secrets
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

SMALL_BODY, LARGE_BODY = 4 << 20, 64 << 20  # bytes of a search, and of documents to add or rerank

_PUBLIC = ("/health", "/docs", "/openapi.json")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"


class Gate:
    """Writes always need the token. Reads need it if the server is `exposed`, or is called by another name."""

    def __init__(
        self,
        app: ASGIApp,
        token: str | None,
        exposed: bool,
        hosts: Collection[str],
        observe: Callable[[str, int, float], None],
    ) -> None:
        self._app, self._token, self._exposed, self._observe = app, token, exposed, observe
        self._hosts = {host.lower() for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status, received = time.perf_counter(), 500, 0
        limit = LARGE_BODY if scope["path"].startswith(("/documents", "/rerank")) else SMALL_BODY
        too_large = HTTPException(413, f"the body is past the limit of {limit:,} bytes")

        async def counted() -> Message:  # a chunked body declares no length
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > limit:
                raise too_large
            return message

        async def noted(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        headers = Headers(scope=scope)
        refusal = self._refusal(scope, headers) or (
            too_large if int(headers.get("content-length", 0)) > limit else None
        )
        try:
            if refusal:
                await JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)(
                    scope, receive, noted
                )
            else:
                await self._app(scope, counted, noted)
        finally:
            self._observe(getattr(scope.get("route"), "path", "other"), status, time.perf_counter() - started)

    def _refusal(self, scope: Scope, headers: Headers) -> HTTPException | None:
        scheme, _, offered = headers.get("authorization", "").partition(" ")
        is_right = self._token and secrets.compare_digest(offered.encode("latin-1"), self._token.encode())
        if (is_right and scheme.lower() == "bearer") or scope["path"] in _PUBLIC:
            return None
        writes = scope["path"].startswith("/documents") and scope["method"] != "GET"
        if writes and not self._token:
            return HTTPException(403, "writes are off; start the server with FLINT_TOKEN set")
        if writes or self._exposed:
            return HTTPException(401, "the Authorization header must be: Bearer TOKEN", {"WWW-Authenticate": "Bearer"})
        # A web page can point its own name at loopback and read the answers, but it cannot hide that name.
        host = headers.get("host", "localhost").lower()
        host = host if host.endswith("]") else host.rsplit(":", 1)[0]
        if not is_loopback(host) and host not in self._hosts:
            return HTTPException(403, "the Host header does not name this machine; behind a proxy, use --allow-host")
        return None
