"""Which devices a model runs on, and which of its layers each one gets."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise

import psutil

from pumice.dispatcher.dispatcher import Dispatcher
from pumice.engine import placement
from pumice.engine.protocol import EngineSettings
from pumice.engine.sizing import MARGIN, MIB, SHARE_HOST_MEMORY, usable_memory
from pumice.errors import PumiceError
from pumice.gpu.adapters import Adapter, choose_adapter, list_adapters
from pumice.heuristics import switch_settings
from pumice.models.model import Model

log = logging.getLogger(__name__)

JOINS_UNASKED = "discrete"


class Devices:
    """`dispatchers` are in the order of their layers."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self.dispatchers: list[Dispatcher] = []
        self._shares: list[float] = []  # of the layers; without them, free memory decides
        self._chosen_by_user = bool(settings.device or any(settings.tensor_split) or not settings.may_split)

    def open(self) -> None:
        """Those that the settings name, or else the best one."""
        settings = self._settings
        names = [name.strip() for name in settings.device.split(",")] if settings.device else []
        if len({name.lower().removeprefix("vulkan") for name in names}) < len(names):
            raise PumiceError(f"-dev names a device twice: {settings.device}")
        if any(settings.tensor_split):
            names = names or [_name(adapter) for adapter in best_adapters()]
            self._shares = [share for share in settings.tensor_split[: len(names)] if share]
            if not self._shares:
                raise PumiceError(f"-ts gives no share to {' or '.join(names)}, and no other device is in use")
            if any(settings.tensor_split[len(names) :]):
                log.warning("-ts has more shares than there are devices; using only %s", ", ".join(names))
            names = [name for name, share in zip(names, settings.tensor_split, strict=False) if share]
        for name in names:
            self._open(name)
        if not names:
            self._open(None)

    def close(self) -> None:
        for dispatcher in self.dispatchers:
            dispatcher.close()

    def usable(self, adapter: Adapter) -> tuple[int, int]:
        """As `usable_memory`. Devices that draw on the host's memory get equal parts of it."""
        free = adapter.free_memory() - max(self._settings.spare_memory * MIB - MARGIN, 0)
        sharing = sum(each.facts.device_type in SHARE_HOST_MEMORY for each in self.dispatchers)
        return usable_memory(adapter.facts.device_type, free, psutil.virtual_memory().available // max(sharing, 1))

    def add_to_fit(self, model: Model, needed: int, scratch: int) -> bool:
        """Opens as few more GPUs as make room for `needed` bytes, if any do. Each has `scratch` bytes of its own."""
        first = self.dispatchers[0].gpu.adapter
        if self._chosen_by_user or model.indivisible or first.facts.device_type != JOINS_UNASKED:
            return False
        needed -= placement.total_bytes(placement.asked_for_host(model, self._settings))
        if needed + scratch <= self.usable(first)[0]:
            return False
        needed += model.layout.matrix_bytes["token_embd.weight"] * (model.head is model.embedding)  # at both ends
        others = [each for each in best_adapters() if each.index != first.index and self.usable(each)[1] > scratch]
        others.sort(key=self.usable, reverse=True)
        chosen = [first]
        while others and sum(self.usable(each)[1] - scratch for each in chosen) < needed:
            chosen.append(others.pop(0))
        if sum(self.usable(each)[0] - scratch for each in chosen) < needed:
            return False
        for adapter in chosen[1:]:
            self._open(_name(adapter))
        return len(chosen) > 1

    def divide(self, models: Sequence[Model], scratch: int) -> Sequence[range | None]:
        """Each device's layers of the first model, or None for all. The draft model is on the last device."""
        model, adapters = models[0], [each.gpu.adapter for each in self.dispatchers]
        if len(adapters) == 1:
            return [None]
        if model.indivisible:
            raise PumiceError(f"a model with {model.indivisible} cannot be split over devices; use -sm none")
        in_host, sizes = placement.asked_for_host(model, self._settings), Counter[int]()
        for weight in placement.weights_of(model):
            sizes[weight.layer] += weight.size * (weight not in in_host)
        embedding, head = sizes.pop(-1, 0), sizes.pop(model.config.layers, 0)
        layers = sorted(sizes)  # a layer that has no weights does not count
        if len(layers) < len(adapters):
            raise PumiceError(f"a model of {len(layers)} layers cannot be split over {len(adapters)} devices")
        if self._shares:  # the head counts as a layer
            cuts = [math.ceil(total * (len(layers) + 1) / sum(self._shares)) for total in accumulate(self._shares)]
        else:
            rooms = [self.usable(adapter)[1] - scratch for adapter in adapters]
            rooms[0] -= head if model.head is model.embedding else embedding
            rooms[-1] -= head + sum(each.weight_bytes for each in models[1:])
            cuts = _cuts_by_size([sizes[layer] for layer in layers], rooms)
        bounds = [0, *(layers[cut] for cut in _none_empty(cuts[:-1], len(layers))), model.config.layers]
        parts = [range(start, stop) for start, stop in pairwise(bounds)]
        listed = (
            f"{part[0]}-{part[-1]} on {_name(adapter)} ({adapter.facts.name})"
            for part, adapter in zip(parts, adapters, strict=True)
        )
        why = "As asked" if self._chosen_by_user else "To fit the model"
        log.info("%s, layers are split by %s: %s", why, "-ts" if self._shares else "free memory", ", ".join(listed))
        return parts

    def _open(self, name: str | None) -> None:
        settings = self._settings
        self.dispatchers.append(
            Dispatcher(
                name, rule_files=settings.rule_files, profile=settings.profile, deterministic=settings.deterministic
            )
        )


def _name(adapter: Adapter) -> str:
    return f"Vulkan{adapter.index}"


def best_adapters() -> list[Adapter]:
    """This machine's devices of its best kind: an integrated GPU beside discrete ones would only slow them."""
    adapters = list_adapters(switch_settings().visible_devices)
    best = choose_adapter(adapters).facts.device_type
    return [each for each in adapters if each.facts.device_type == best and not each.obstacle]


def _cuts_by_size(sizes: Sequence[int], rooms: Sequence[int]) -> list[int]:
    """Where each room's layers end, so that all are about equally full."""
    ends, totals = [0, *accumulate(max(size, 1) for size in sizes)], list(accumulate(max(room, 1) for room in rooms))
    return [min(range(len(ends)), key=lambda cut: abs(ends[cut] / ends[-1] - total / totals[-1])) for total in totals]


def _none_empty(cuts: Sequence[int], layers: int) -> list[int]:
    moved = [0]
    for index, cut in enumerate(cuts):
        moved.append(min(max(cut, moved[-1] + 1), layers - len(cuts) + index))
    return moved[1:]
