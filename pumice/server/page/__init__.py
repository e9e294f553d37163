"""The page at /: a chat, and a live view of the engine."""

from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response

PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    "/page/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/page/{name}.js": (f"{name}.js", "text/javascript") for name in ("common", "chat", "markdown", "monitor")},
}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


async def page_file(request: Request) -> Response:
    name, media_type = PAGE_FILES[request.scope["path"]]
    return Response(files(__name__).joinpath(name).read_bytes(), media_type=media_type, headers=HEADERS)
