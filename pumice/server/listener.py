"""Opens the server's socket, before anything slow is imported."""

import ipaddress
import logging
import os
import socket
from pathlib import Path

from pumice.errors import PumiceError
from pumice.server.settings import Settings

log = logging.getLogger(__name__)

BACKLOG = 2048


def listen(settings: Settings) -> socket.socket:
    listener = bind(settings)
    log.info("listening on %s", url_of(listener, settings))
    return listener


def bind(settings: Settings) -> socket.socket:
    host = settings.host.strip("[]")
    try:
        if host.endswith(".sock"):
            return listen_on_path(Path(host))
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server(
            (host, settings.port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        where = host if host.endswith(".sock") else f"{host} port {settings.port}"
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise PumiceError(f"cannot listen on {where}: {cause}; choose another with --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit this
    warn_if_exposed(listener.getsockname()[0], settings)
    return listener


def listen_on_path(path: Path) -> socket.socket:
    if os.name == "nt":
        raise ValueError("Windows has no Unix sockets for Python")
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)):  # left by a server that has gone
                path.unlink()
    return socket.create_server(str(path), family=socket.AF_UNIX, backlog=BACKLOG)


def warn_if_exposed(address: str, settings: Settings) -> None:
    if not settings.api_keys and not ipaddress.ip_address(address).is_loopback:
        log.warning("anyone who can reach %s can use this server; set --api-key", address)


def url_of(listener: socket.socket, settings: Settings) -> str:
    if isinstance(address := listener.getsockname(), str):
        return address
    host = f"[{address[0]}]" if ":" in address[0] else address[0]
    return f"{'https' if settings.ssl_cert_file else 'http'}://{host}:{address[1]}{settings.api_prefix}"
