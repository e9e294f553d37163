"""Everything besides the shipped rules that bears on selection, and the rules that are in force as a result."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from pumice.device_facts import DeviceFacts
from pumice.heuristics.devices import core_count, describe
from pumice.heuristics.rule_files import shipped_rules
from pumice.heuristics.rules import Facts, Rule
from pumice.kernels.kernel import Kernel

Variant = tuple[str, frozenset[tuple[str, object]]]


def variant(kernel: Kernel, constants: Mapping[str, object]) -> Variant:
    return kernel.name, frozenset(constants.items())


@dataclass(frozen=True)
class Overrides:
    rules: tuple[Rule, ...] = ()  # tuned and user rules; each replaces an earlier rule of the same id
    switches: frozenset[str] = frozenset()  # in lower case, without GGML_VK_
    profile: DeviceFacts | None = None  # rules see this device in place of the present one
    deterministic: bool = False
    left_out: frozenset[str] = frozenset()  # ids of rules to ignore
    rejected: frozenset[Variant] = frozenset()  # failed verification

    def rejecting(self, kernel: Kernel, constants: Mapping[str, object]) -> "Overrides":
        """With a Dispatch's constants ruled out: selection falls to fewer adjustments, then to the next kernel."""
        return dataclasses.replace(self, rejected=self.rejected | {variant(kernel, constants)})

    def without(self, *rule_ids: str) -> "Overrides":
        return dataclasses.replace(self, left_out=self.left_out | set(rule_ids))

    def adding(self, *rules: Rule) -> "Overrides":
        return dataclasses.replace(self, rules=(*self.rules, *rules))


class Rulebook:
    """The rules that can apply to one device, weakest first, and the device as far as they trust it."""

    def __init__(self, device: DeviceFacts, overrides: Overrides) -> None:
        self.overrides = overrides
        by_id = {rule.id: rule for rule in (*shipped_rules(), *overrides.rules)}
        self.known = sorted(by_id.values(), key=lambda rule: rule.layer)
        subject = overrides.profile or device
        reported = self._facts(subject)
        self.withdrawn = self._withdrawals(reported)
        # A plan must suit the device that the rules see, and run on the present one. They differ under a profile.
        self.subject = _corrected(subject, self.withdrawn)
        self.device = _corrected(device, self._withdrawals(self._facts(device)))
        self.facts = {**self._facts(self.subject), "class": reported["class"]}
        self.rules = [rule for rule in self._in_force(reported) if rule.guard.may_hold(self.facts)]
        if overrides.deterministic:
            self.rules = [rule for rule in self.rules if not _varies_with_width(rule)]
        self._by_op: dict[str, list[Rule]] = {}

    def for_op(self, name: str) -> list[Rule]:
        if name not in self._by_op:
            self._by_op[name] = [rule for rule in self.rules if rule.guard.may_hold({"op": name})]
        return self._by_op[name]

    @cached_property
    def to_confirm(self) -> list[Rule]:
        """The rules to time against the plans without them. A profile's rules apply unconfirmed."""
        return [] if self.overrides.profile else [rule for rule in self.rules if rule.confirm]

    @cached_property
    def fingerprint(self) -> str:
        """The same in every process for rules that choose alike."""
        return json.dumps([self.subject, self.device, self.rules], default=_canonical)

    def _facts(self, device: DeviceFacts) -> Facts:
        return {**describe(device), "switch": self.overrides.switches, "deterministic": self.overrides.deterministic}

    def _in_force(self, facts: Facts) -> list[Rule]:
        skipped = set(self.overrides.left_out)
        for rule in reversed(self.known):
            if rule.skip and rule.id not in skipped and rule.guard.holds(facts):
                skipped |= rule.skip
        return [rule for rule in self.known if rule.id not in skipped]

    def _withdrawals(self, facts: Facts) -> dict[str, Rule]:
        rules = [rule for rule in self._in_force(facts) if rule.withdraw and rule.guard.holds(facts)]
        return {name: rule for rule in rules for name in rule.withdraw if facts[name]}


@lru_cache(maxsize=64)
def rulebook(device: DeviceFacts, overrides: Overrides) -> Rulebook:
    return Rulebook(device, overrides)


def _canonical(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)


def _corrected(device: DeviceFacts, withdrawn: Mapping[str, Rule]) -> DeviceFacts:
    emptied = {name: type(getattr(device, name))() for name in withdrawn}
    return dataclasses.replace(device, cores=core_count(device), **emptied)


def _varies_with_width(rule: Rule) -> bool:
    """Such a rule lets the size of a batch change the order of a sum. The deterministic ones are written not to."""
    keys = rule.guard.keys
    return "deterministic" not in keys and bool(keys & {"n", "columns"} or rule.chunks)
