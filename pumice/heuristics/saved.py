"""What pumice has measured about a device and its driver: tuned rules, and verdicts on rules that need confirming."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path

from pumice.device_facts import DeviceFacts
from pumice.heuristics.documents import FORMAT_VERSION
from pumice.storage import cache_dir, save_cache


def tuning_path(device: DeviceFacts) -> Path:
    driver = zlib.crc32(f"{device.name} {device.driver_id} {device.driver_version}".encode())
    return cache_dir() / "tuning" / f"{device.vendor_id:04x}-{device.device_id:04x}-{driver:08x}.yaml"


def read_confirmations(device: DeviceFacts) -> dict[str, bool]:
    """Whether each timed rule was kept. A damaged file counts as none, so the rules are timed again."""
    try:
        saved = json.loads(_confirmations_path(device).read_bytes())
        return (
            {rule: kept is True for rule, kept in saved["kept"].items()} if saved["version"] == FORMAT_VERSION else {}
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def save_confirmations(device: DeviceFacts, verdicts: Mapping[str, bool]) -> None:
    kept = {**read_confirmations(device), **verdicts}
    save_cache(_confirmations_path(device), json.dumps({"version": FORMAT_VERSION, "kept": kept}, indent=1).encode())


def _confirmations_path(device: DeviceFacts) -> Path:
    return tuning_path(device).with_suffix(".confirmed.json")
