"""Where pumice keeps what it has learnt about a machine, and how those files are written."""

import logging
import os
import secrets
from functools import cache
from pathlib import Path

import platformdirs

log = logging.getLogger(__name__)


def cache_dir() -> Path:
    return Path(os.environ.get("PUMICE_CACHE_DIR") or platformdirs.user_cache_dir("pumice"))


def write_atomically(path: Path, data: bytes) -> None:
    """A reader, or another server writing at once, sees the old file or the new one and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)  # or a full disk would gain one at every try


def save_cache(path: Path, data: bytes) -> None:
    """Like `write_atomically`, for files that can be rebuilt: a read-only or full disk does not stop the server."""
    try:
        write_atomically(path, data)
    except OSError as error:
        _warn_once(cache_dir(), error.strerror)


@cache
def _warn_once(folder: Path, cause: str | None) -> None:
    log.warning("Could not save to %s, so the next start will be slow too: %s", folder, cause)
