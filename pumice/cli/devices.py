"""`pumice devices`"""

import logging
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pumice.cli.model_options import Device
from pumice.errors import PumiceError
from pumice.gpu.adapters import list_adapters
from pumice.gpu.api import NO_DRIVER
from pumice.heuristics import Overrides, banner, device_class, rulebook, switch_settings, switch_warnings
from pumice.heuristics.devices import profile_text
from pumice.heuristics.switches import active_switches

log = logging.getLogger(__name__)
GIB = 1 << 30


def devices(
    file: Annotated[Path | None, Argument(help="Where --save writes. Default: VENDOR-DEVICE.yaml.")] = None,
    save: Annotated[bool, Option("--save", help="Write a profile, for --profile or a bug report.")] = False,
    device: Device = None,
) -> None:
    """List the Vulkan devices, as the rules and switches leave them."""
    if file and not save:
        raise PumiceError(f"to write {file}, add --save")
    adapters = list_adapters(switch_settings().visible_devices)
    if not adapters:
        raise PumiceError(f"no Vulkan device found: {NO_DRIVER}")
    print(f"ggml_vulkan: Found {len(adapters)} Vulkan devices:")
    for adapter in adapters:
        facts = adapter.facts
        heaps = (f"{heap.size / GIB:.1f} GiB {'device' if heap.device_local else 'host'}" for heap in facts.heaps)
        print(banner(adapter.index, rulebook(facts, Overrides(switches=active_switches())).device))
        print(f"  Vulkan{adapter.index}: {facts.vendor_id:04x}:{facts.device_id:04x}, driver {facts.driver_version}")
        print(f"  class: {device_class(facts)} | heaps: {', '.join(heaps)}")
        if adapter.obstacle:
            print(f"  cannot be used: {adapter.obstacle}")
    if save:
        _save_profile(device, file)
    else:  # opening a device gives these warnings too
        for warning in switch_warnings():
            log.warning("%s", warning)


def _save_profile(device: str | None, file: Path | None) -> None:
    from pumice.dispatcher.dispatcher import Dispatcher  # the fragment order is known only once a device is open

    with closing(Dispatcher(device)) as dispatcher:
        facts = dispatcher.facts
    path = file or Path(f"{facts.vendor_id:04x}-{facts.device_id:04x}.yaml")
    try:
        with path.open("x", encoding="utf-8") as opened:
            opened.write(profile_text(facts))
    except OSError as error:
        raise PumiceError(f"cannot write {path}: {error.strerror}") from None
    print(f"Wrote the profile of {facts.name} to {path}")
