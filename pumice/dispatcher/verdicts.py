"""What is known about a device's pipelines from earlier starts: the driver's cache, and which ones were verified."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

from pumice.device_facts import DeviceFacts
from pumice.dispatcher.launch import Variant
from pumice.kernels.binaries import SPIRV_DIR, load_binary
from pumice.storage import cache_dir, save_cache

FORMAT_VERSION = 1
CRASHED = "crashed the driver during an earlier check"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


@cache
def _binary_digest(name: str) -> str:
    return hashlib.sha256(load_binary(name)).hexdigest()


def _remove(marker: Path) -> None:
    with suppress(OSError):  # a read-only disk refuses even if there is no such file
        marker.unlink()


def _subject_key(subject: str) -> str:
    installed = [each.stat().st_mtime_ns for each in (Path(__file__), SPIRV_DIR / "sources.json")]
    return _digest(subject, installed)


class DeviceRecord:
    """A verdict is empty for a pipeline that passed, and otherwise says what went wrong."""

    def __init__(self, facts: DeviceFacts) -> None:
        driver = (
            facts.name,
            facts.vendor_id,
            facts.device_id,
            facts.driver_id,
            facts.driver_version,
            facts.subgroup_size,
        )
        self._folder = cache_dir() / f"devices-v{FORMAT_VERSION}" / _digest(*driver)
        self._verdicts = self._read_verdicts()
        self._prepared: dict[str, dict[str, int]] = {}
        for marker in self._folder.glob("checking-*"):
            *_, process, key = marker.name.split("-")
            if not psutil.pid_exists(int(process)):
                self._note_crash(key)
                _remove(marker)

    def verdict(self, variant: Variant) -> str | None:
        verdict = self._verdicts.get(self._key(variant))
        return None if verdict == "interrupted" else verdict

    def was_interrupted(self, variant: Variant) -> bool:
        return self._verdicts.get(self._key(variant)) == "interrupted"

    def save_verdict(self, variant: Variant, verdict: str) -> None:
        self._save(self._key(variant), verdict)

    @contextmanager
    def checking(self, variant: Variant, stage: str = "running") -> Iterator[None]:
        """Leaves a marker behind if the process dies meanwhile."""
        marker = self._folder / f"checking-{stage}-{os.getpid()}-{self._key(variant)}"
        save_cache(marker, b"")
        try:
            yield
        finally:
            _remove(marker)

    def pipeline_cache(self) -> bytes:
        """Drivers trust this data, so a damaged file is dropped. Without it or the verdicts, nothing is prepared."""
        with suppress(OSError, ValueError):
            stored = (self._folder / "pipelines.bin").read_bytes()
            if self._verdicts and stored[:4] == zlib.crc32(stored[4:]).to_bytes(4, "little"):
                prepared, data = stored[4:].split(b"\n", 1)
                self._prepared = dict(json.loads(prepared))
                return data
        return b""

    def prepared(self, subject: str) -> dict[str, int]:
        """The scratch sizes of a subject whose pipelines are all in the cache. Void if any pipeline has ever failed."""
        return {} if any(self._verdicts.values()) else self._prepared.get(_subject_key(subject), {})

    def note_prepared(self, subject: str, scratch_sizes: dict[str, int]) -> None:
        self._prepared[_subject_key(subject)] = scratch_sizes

    def save_pipeline_cache(self, data: bytes) -> None:
        """What is prepared goes in the same file, which another server may replace with its own."""
        stored = json.dumps(self._prepared).encode() + b"\n" + data
        save_cache(self._folder / "pipelines.bin", zlib.crc32(stored).to_bytes(4, "little") + stored)

    def _key(self, variant: Variant) -> str:
        return _digest(_binary_digest(variant.key[0]), variant.key[1])

    def _note_crash(self, key: str) -> None:
        # Once may have been a user's kill, which must not cost them a good kernel for ever.
        self._save(key, CRASHED if self._verdicts.get(key) == "interrupted" else "interrupted")

    def _read_verdicts(self) -> dict[str, str]:
        with suppress(OSError, ValueError):
            stored = json.loads((self._folder / "verdicts.json").read_bytes())
            if isinstance(stored, dict):
                return {key: verdict for key, verdict in stored.items() if isinstance(verdict, str)}
        return {}

    def _save(self, key: str, verdict: str) -> None:
        self._verdicts = {**self._verdicts, **self._read_verdicts(), key: verdict}  # another server may have added some
        save_cache(self._folder / "verdicts.json", json.dumps(self._verdicts).encode())
