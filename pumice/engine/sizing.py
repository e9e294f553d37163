"""How large the KV pool is."""

from pumice.device_facts import DeviceType
from pumice.engine.protocol import EngineSettings
from pumice.engine.windows import window_pages
from pumice.errors import OutOfDeviceMemoryError
from pumice.kernels.kernel import ceil_div
from pumice.kernels.ops import PAGE_TOKENS
from pumice.models.model import Model
from pumice.models.tracing import Limits

MIB = 1 << 20
MARGIN = 1024 * MIB
SHARE_HOST_MEMORY = ("integrated", "software")
LEAST_SLOTS = 4  # to which sliding windows may bring the default down
LEAST_SNAPSHOTS, EXTRA_SNAPSHOTS = 2, 8
LEAST_CONTEXT = 4096  # the margin gives way before the pool gets smaller than this


def usable_memory(device_type: DeviceType, free: int, available_ram: int) -> tuple[int, int]:
    """The bytes that can be allocated, and the bytes that a pool of default size may bring the total to."""
    if device_type in SHARE_HOST_MEMORY:
        return min(free, available_ram), min(free - MARGIN, available_ram * 3 // 4)
    return free, free - MARGIN


def pool_pages(
    context: int, slots: int, trained: int, page_bytes: int, fixed_bytes: int, usable: tuple[int, int]
) -> int:
    """Pages for `context` tokens or, if that is 0, as many as are useful and fit. `fixed_bytes` is all but the pool."""
    free, comfortable = usable
    fitting = (free - fixed_bytes) // page_bytes - 1  # less the scratch page
    if context:
        pages = ceil_div(context, PAGE_TOKENS)
    else:
        least = min(ceil_div(min(trained, LEAST_CONTEXT), PAGE_TOKENS), max(fitting // 2, 1))
        pages = min(slots * ceil_div(trained, PAGE_TOKENS), max((comfortable - fixed_bytes) // page_bytes - 1, least))
    if pages > fitting:
        raise out_of_memory(pages, page_bytes, fixed_bytes, free)
    return pages


def window_pool(
    settings: EngineSettings, limits: Limits, model: Model, page_bytes: int, twin_bytes: int, room: int
) -> tuple[int, int]:
    """The slots, and the pages of a separate pool for sliding-window layers: none if the main one would be no larger.

    `page_bytes` covers all layers, and `twin_bytes` those with a window. `room` is for both pools.
    """
    slots, wanted = limits.slots, ceil_div(settings.context or model.config.trained_context, PAGE_TOKENS)
    if not model.window:
        return slots, 0
    # Each slot needs a window. Where memory is short, a long context is worth more than slots nobody asked for.
    while not settings.slots and slots >= 2 * LEAST_SLOTS and wanted * page_bytes > room:
        if window_pages(model.window, slots, limits.tokens) * twin_bytes <= room // 2:
            break
        slots //= 2
    twins = window_pages(model.window, slots, limits.tokens)
    undivided = wanted if settings.context else min(slots * wanted, room // page_bytes - 1)
    return slots, twins + 1 if twins < undivided else 0


def least_pool_bytes(settings: EngineSettings, limits: Limits, model: Model, page_bytes: int, twin_bytes: int) -> int:
    """Of all the pools, for the context that was asked for or else the least that is of use."""
    pages = ceil_div(settings.context or min(model.config.trained_context, LEAST_CONTEXT), PAGE_TOKENS) + 1
    twins = window_pool(settings, limits, model, page_bytes, twin_bytes, room=0)[1]
    states = ((settings.slots or 1) + LEAST_SNAPSHOTS) * sum(model.states)
    return pages * (page_bytes - twin_bytes * bool(twins)) + twins * twin_bytes + states


def state_pool(
    settings: EngineSettings, slots: int, model: Model, page_bytes: int, room: int, largest_buffer: int
) -> tuple[int, int]:
    """The slots, and the cells for their recurrent states and for snapshots. `room` is for the KV pool as well."""
    if not model.states:
        return slots, 0
    budget = min(room - ceil_div(settings.context, PAGE_TOKENS) * page_bytes, room // (2 if settings.context else 3))
    most = largest_buffer // max(model.states)
    cells = min(budget // sum(model.states), most, 2 * slots + EXTRA_SNAPSHOTS)
    if not settings.slots:
        slots = max(min(slots, cells * 2 // 3, cells - LEAST_SNAPSHOTS), 1)
    if slots + LEAST_SNAPSHOTS > most:
        raise OutOfDeviceMemoryError(f"the recurrent states of {slots} slots pass the largest buffer; lower -np")
    return slots, max(cells, slots + LEAST_SNAPSHOTS)


def out_of_memory(pages: int, page_bytes: int, fixed_bytes: int, free: int) -> OutOfDeviceMemoryError:
    pool_bytes = (pages + 1) * page_bytes
    fitting = (free - fixed_bytes) // page_bytes - 1
    if fitting < 1:
        advice = "use a smaller model or quantisation, or lower -b or -np"
    else:
        advice = f"lower -c to {fitting * PAGE_TOKENS} or less" if fitting < pages else "lower -c"
        advice += ", or shrink the cache with -ctk q8_0 -ctv q8_0"
    return OutOfDeviceMemoryError(
        f"out of device memory: {(fixed_bytes + pool_bytes) / MIB:.0f} MiB is needed ({fixed_bytes / MIB:.0f} for "
        f"weights and buffers, {pool_bytes / MIB:.0f} for a KV cache of {pages * PAGE_TOKENS} tokens) and "
        f"{free / MIB:.0f} MiB is free; {advice}"
    )
