"""How large the KV pool is."""

from pumice.device_facts import DeviceType
from pumice.errors import OutOfDeviceMemoryError
from pumice.kernels.kernel import ceil_div
from pumice.kernels.ops import PAGE_TOKENS

MIB = 1 << 20
MARGIN = 1024 * MIB
LEAST_CONTEXT = 4096  # the margin gives way before the pool gets smaller than this


def usable_memory(device_type: DeviceType, free: int, available_ram: int) -> tuple[int, int]:
    """The bytes that can be allocated, and the bytes that a pool of default size may bring the total to."""
    if device_type in ("integrated", "software"):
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
