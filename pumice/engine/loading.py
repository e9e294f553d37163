"""Start-up: from settings to a model that is ready to run, with a KV pool that fits beside it."""

import hashlib
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import psutil

from pumice.device_facts import DeviceType
from pumice.dispatcher.dispatcher import Dispatcher
from pumice.engine import placement
from pumice.engine.pacing import Pace, SoftwarePace
from pumice.engine.protocol import EngineInfo, EngineSettings, Progress
from pumice.engine.runner import Runner
from pumice.engine.sampler import ROW_EDIT_BYTES
from pumice.engine.sizing import (
    MARGIN,
    MIB,
    SHARE_HOST_MEMORY,
    least_pool_bytes,
    out_of_memory,
    pool_pages,
    state_pool,
    usable_memory,
    window_pool,
)
from pumice.errors import BufferTooLargeError, OutOfDeviceMemoryError, PumiceError
from pumice.kernels.ops import PAGE_TOKENS
from pumice.models.checkpoint import Checkpoint
from pumice.models.forward import Forward, load_model, page_bytes, plan_model, scratch_sizes
from pumice.models.model import Model
from pumice.models.sources import open_checkpoint
from pumice.models.tracing import Limits
from pumice.storage import cache_dir

log = logging.getLogger(__name__)

GPU_SLOTS, SOFTWARE_SLOTS = 32, 4
SPARE_ROWS = 24  # of logits, beyond one for each slot: for drafts, and for prompts' log probabilities
VOCABULARY_PADDING = 512  # how far the sizes of one vocabulary may differ between models
DRAFT_OVERHEAD = 0.1  # of a step: small models are bound by dispatches, not by their weights


@dataclass(frozen=True)
class Parts:
    info: EngineInfo
    metadata: Mapping[str, Any]
    runner: Runner
    draft: Runner | None
    draft_cost: float
    pace: Pace


def load(dispatcher: Dispatcher, settings: EngineSettings, progress: Progress) -> Parts:
    checkpoints = [open_checkpoint(settings.model, settings.quantise)]
    if settings.draft_model and settings.max_draft:
        checkpoints.append(open_checkpoint(settings.draft_model))
        _check_vocabularies(*checkpoints)
    adapter = dispatcher.gpu.adapter
    software = adapter.facts.device_type == "software"
    planned = [plan_model(checkpoint) for checkpoint in checkpoints]
    if any(model.states for model in planned[1:]):
        raise PumiceError(f"{checkpoints[1].name} has recurrent layers, so it cannot be a draft model; leave out -md")
    config = planned[0].config
    slots = settings.slots or (SOFTWARE_SLOTS if software else GPU_SLOTS)
    batch = min(settings.batch, SoftwarePace.LONGEST) if software else settings.batch
    batch = min(batch, *(model.most_tokens for model in planned))
    rows = slots + SPARE_ROWS
    limits = Limits(1, slots, max(batch, rows), rows, settings.key_type, settings.value_type)
    limits, scratch = _within_allocations(dispatcher, planned, limits)

    weight_bytes = sum(model.weight_bytes for model in planned)
    page = sum(page_bytes(model, limits.key_type, limits.value_type) for model in planned)
    free = adapter.free_memory() - max(settings.spare_memory * MIB - MARGIN, 0)
    usable = usable_memory(adapter.facts.device_type, free, psutil.virtual_memory().available)
    twin = page_bytes(planned[0], limits.key_type, limits.value_type, windows_only=True)
    needed = weight_bytes + scratch + least_pool_bytes(settings, limits, planned[0], page, twin)
    in_host, freed = _place(adapter.facts.device_type, settings, planned[0], needed, usable)
    slots, twins = window_pool(settings, limits, planned[0], page, twin, usable[1] - weight_bytes + freed - scratch)
    page, fixed = page - twin * bool(twins), weight_bytes - freed + scratch + twins * twin
    slots, cells = state_pool(
        settings, slots, planned[0], page, usable[1] - fixed, dispatcher.gpu.memory.max_allocation
    )
    fixed += (state_bytes := cells * sum(planned[0].states))
    pages = pool_pages(settings.context, slots, config.trained_context, page, fixed, usable)
    if pages > (most := _most_pages(dispatcher, planned, limits)):
        if settings.context:
            raise OutOfDeviceMemoryError(
                f"the KV cache is past this device's largest buffer; lower -c to {most * PAGE_TOKENS} or less"
            )
        pages = most
    limits = replace(limits, slots=slots, pages=pages + 1, twins=min(twins, pages + 1), cells=cells)
    try:
        models = [load_model(dispatcher, checkpoints[0], progress, in_host)]
        models += [load_model(dispatcher, checkpoint, progress) for checkpoint in checkpoints[1:]]
        forwards = (  # a draft model keeps whole pages for all its layers
            Forward(dispatcher, model, replace(limits, twins=0) if index else limits, progress)
            for index, model in enumerate(models)
        )
        runners = [Runner(forward, config.vocabulary) for forward in forwards]
    except BufferTooLargeError:
        raise  # free memory is beside the point
    except OutOfDeviceMemoryError as error:
        shortage = out_of_memory(pages, page, fixed, usable[0])
        raise OutOfDeviceMemoryError(f"{shortage} ({error})") from error
    info = EngineInfo(
        model_name=checkpoints[0].name,
        device_name=adapter.facts.name,
        device_type=adapter.facts.device_type,
        vocabulary=config.vocabulary,
        trained_context=config.trained_context,
        context=min(settings.context or pages * PAGE_TOKENS, config.trained_context),
        pool_tokens=pages * PAGE_TOKENS,
        slots=limits.slots,
        weight_bytes=weight_bytes,
        kv_bytes=limits.pages * page + limits.twins * twin + state_bytes,
        parameters=sum(math.prod(tensor.shape) for tensor in checkpoints[0].tensors.values()),
    )
    pace = SoftwarePace(limits.tokens) if software else _measure_pace(runners[0], settings, info)
    draft_cost = models[-1].weight_bytes / models[0].weight_bytes + DRAFT_OVERHEAD
    return Parts(info, checkpoints[0].metadata, runners[0], runners[1] if runners[1:] else None, draft_cost, pace)


def _place(
    device_type: DeviceType, settings: EngineSettings, model: Model, needed: int, usable: tuple[int, int]
) -> tuple[list[str], int]:
    """The tensors that stay in host memory, and the bytes of device memory that this frees."""
    in_host = asked = placement.asked_for_host(model, settings)
    if device_type == "integrated":
        if asked:
            log.info("-ngl, -cmoe, -ncmoe and -ot have no effect: this GPU's memory is the host's")
        return [], 0
    separate = device_type not in SHARE_HOST_MEMORY
    if separate and settings.fit and needed - placement.total_bytes(asked) > usable[0]:
        in_host = placement.fitted(model, asked, needed - usable[1])
    size, ram = placement.total_bytes(in_host), psutil.virtual_memory().available
    if size > ram:
        raise OutOfDeviceMemoryError(
            f"out of memory: {size / MIB:.0f} MiB of weights must stay in host memory and {ram / MIB:.0f} MiB is free; "
            "use a smaller model or quantisation, or lower -c"
        )
    if in_host:
        by_choice = len(in_host) == len(asked)
        log.log(logging.INFO if by_choice else logging.WARNING, "%s", placement.describe(in_host, model, by_choice))
    return [weight.name for weight in in_host], size * separate


def _measure_pace(runner: Runner, settings: EngineSettings, info: EngineInfo) -> Pace:
    name = hashlib.sha256(repr((settings, info.device_name, info.weight_bytes)).encode()).hexdigest()[:20]
    measured = Pace.measure(runner.time_slice, runner.forward.limits.tokens, info.context)
    return measured.as_before(cache_dir() / "paces-v1" / f"{name}.json")


def _within_allocations(dispatcher: Dispatcher, models: list[Model], limits: Limits) -> tuple[Limits, int]:
    """Narrows the step until each working buffer fits in one allocation. Also returns the bytes of them all."""
    largest = dispatcher.gpu.memory.max_allocation
    rows = max(min(limits.logit_rows, largest // max(ROW_EDIT_BYTES, *(4 * model.head.rows for model in models))), 1)
    slots = min(limits.slots, rows)
    if slots < limits.slots:
        log.warning("Using %d slots: the device cannot allocate the logits of %d", slots, limits.slots)
    limits = replace(limits, slots=slots, logit_rows=rows)
    while True:
        sizes = [size for model in models for size in scratch_sizes(model, dispatcher.planner, limits)]
        if max(sizes) <= largest or limits.tokens <= rows:
            return limits, sum(sizes)
        limits = replace(limits, tokens=max(limits.tokens // 2, rows))


def _most_pages(dispatcher: Dispatcher, models: list[Model], limits: Limits) -> int:
    """A layer's keys are one buffer, and so are its values."""
    types = (limits.key_type, limits.value_type)
    widest = max(heads.page_bytes(type) for model in models for heads in model.caches for type in types)
    return dispatcher.gpu.memory.max_allocation // widest - 1


def _check_vocabularies(main: Checkpoint, draft: Checkpoint) -> None:
    ours, theirs = (each.metadata.get("tokenizer.ggml.tokens", []) for each in (main, draft))
    # A family's models differ in a few special tokens and in padding, which only costs some wrong guesses.
    differing = sum(one != other for one, other in zip(ours, theirs, strict=False))
    if differing > len(ours) // 100 or abs(len(ours) - len(theirs)) > VOCABULARY_PADDING:
        raise PumiceError(f"the draft model {draft.name} does not have the vocabulary of {main.name}")
