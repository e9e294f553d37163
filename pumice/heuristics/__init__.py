"""Chooses kernels from rules: `select(device, op, overrides)` gives a plan, and the rules that made it."""

from pumice.heuristics.devices import banner, device_class, load_profile, profile_names
from pumice.heuristics.loading import load_overrides
from pumice.heuristics.overrides import Overrides, rulebook
from pumice.heuristics.selection import Dispatch, Plan, select
from pumice.heuristics.switches import SwitchSettings, switch_settings, switch_warnings

__all__ = [
    "Dispatch",
    "Overrides",
    "Plan",
    "SwitchSettings",
    "banner",
    "device_class",
    "load_overrides",
    "load_profile",
    "profile_names",
    "rulebook",
    "select",
    "switch_settings",
    "switch_warnings",
]
