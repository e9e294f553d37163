"""Decides who may call the server: host names, origins and keys. Plain ASGI, and nothing runs per token."""

import hmac
import ipaddress
import logging
import re
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pumice.server.errors import ApiError, error_response
from pumice.server.page import PAGE_FILES
from pumice.server.settings import Settings

log = logging.getLogger(__name__)

OPEN_PATHS = {"/health", "/v1/health", *PAGE_FILES}
# Nobody can register these on the internet, so no web page can be served from one and then rebind it.
PRIVATE_SUFFIXES = (".localhost", ".local", ".internal")
AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?", re.ASCII)
MAX_LOGGED_REFUSALS = 20


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.app = app
        self._prefix = settings.api_prefix
        self._keys = [key.encode() for key in settings.api_keys]
        self._hosts = [name.lower() for name in (settings.host, *settings.allowed_hosts)]
        self._origins = [origin.lower().rstrip("/") for origin in settings.cors_origins]
        self._logged: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        headers, path = Headers(scope=scope), scope["path"]
        origin = headers.get("origin", "")
        invited = bool(origin) and any(fnmatchcase(origin.lower(), allowed) for allowed in self._origins)
        inner_path = path.removeprefix(self._prefix)
        answer: ASGIApp
        if reason := self._refusal(headers, invited):
            if reason not in self._logged and len(self._logged) < MAX_LOGGED_REFUSALS:
                self._logged.add(reason)  # a browser hides the reply from its page, so the log has to tell
                log.warning("refused a request: %s", reason)
            answer = error_response(ApiError(403, reason), inner_path)
        elif invited and scope["method"] == "OPTIONS":
            answer = preflight(headers)
        elif path == self._prefix:
            answer = RedirectResponse(f"{path}/")  # the page's links are relative
        elif not path.startswith(f"{self._prefix}/"):
            answer = error_response(ApiError(404, f"this server's paths start with {self._prefix}/"), path)
        elif self._keys and inner_path not in OPEN_PATHS and not self._has_key(headers):
            answer = error_response(ApiError(401, "Invalid API Key"), inner_path)
            answer.headers["WWW-Authenticate"] = "Bearer"
        else:
            answer, scope = self.app, {**scope, "path": inner_path}
        await answer(scope, receive, allowing(origin, send) if invited else send)

    def _refusal(self, headers: Headers, invited: bool) -> str | None:
        host, origin, site = headers.get("host", "localhost"), headers.get("origin"), headers.get("sec-fetch-site")
        if not self._answers_to(host):
            return f"the host name {host!r:.100} is not allowed; if it is this server's, add it to --allowed-hosts"
        if invited:
            return None
        if origin is not None:
            authority = origin.partition("://")[2]
            # A proxy may have rewritten Host; then the browser's word counts, for a name that we answer to.
            if authority.lower() == host.lower() or (site == "same-origin" and self._answers_to(authority)):
                return None
            return f"the origin {origin!r:.100} is not allowed; if you trust it, add it to --cors-origins"
        if site in ("cross-site", "same-site") and headers.get("sec-fetch-dest") != "document":
            return "a page from another origin may link to this server, but not embed it"
        return None

    def _answers_to(self, authority: str) -> bool:
        if not (match := AUTHORITY.fullmatch(authority.lower())):
            return False
        name = match[1] or match[2]
        if "." not in name or name.endswith(PRIVATE_SUFFIXES) or any(fnmatchcase(name, host) for host in self._hosts):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True

    def _has_key(self, headers: Headers) -> bool:
        offered = (re.sub(r"(?i)^bearer +", "", headers.get("authorization", "")), headers.get("x-api-key", ""))
        return any(hmac.compare_digest(text.encode("latin-1"), key) for text in offered for key in self._keys)


def preflight(headers: Headers) -> Response:
    allowed = {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": headers.get("access-control-request-headers", ""),
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": "600",
    }
    return Response(status_code=204, headers=allowed)


def allowing(origin: str, send: Send) -> Send:
    extra = [
        (b"access-control-allow-origin", origin.encode("latin-1")),
        (b"access-control-expose-headers", b"retry-after"),
        (b"vary", b"origin"),
    ]

    async def send_with_origin(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), *extra]}
        await send(message)

    return send_with_origin
