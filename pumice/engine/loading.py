"""Start-up: from settings to a model that is ready to run, with a KV pool that fits beside it."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import psutil

from pumice.dispatcher.dispatcher import Dispatcher
from pumice.engine.pacing import Pace, SoftwarePace
from pumice.engine.protocol import EngineInfo, EngineSettings, Progress
from pumice.engine.runner import Runner
from pumice.engine.sizing import out_of_memory, pool_pages, usable_memory, window_pool
from pumice.errors import OutOfDeviceMemoryError, PumiceError
from pumice.kernels.ops import PAGE_TOKENS
from pumice.models.checkpoint import Checkpoint
from pumice.models.forward import Forward, load_model, page_bytes, plan_model, scratch_sizes
from pumice.models.model import Model
from pumice.models.sources import open_checkpoint
from pumice.models.tracing import Limits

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
    config = planned[0].config
    slots = settings.slots or (SOFTWARE_SLOTS if software else GPU_SLOTS)
    batch = min(settings.batch, SoftwarePace.LONGEST) if software else settings.batch
    rows = slots + SPARE_ROWS
    limits = Limits(1, slots, max(batch, rows), rows, settings.key_type, settings.value_type)
    limits, scratch = _within_allocations(dispatcher, planned, limits)

    weight_bytes = sum(model.weight_bytes for model in planned)
    page = sum(page_bytes(model, limits.key_type, limits.value_type) for model in planned)
    usable = usable_memory(adapter.facts.device_type, adapter.free_memory(), psutil.virtual_memory().available)
    twin = page_bytes(planned[0], limits.key_type, limits.value_type, windows_only=True)
    slots, twins = window_pool(settings, limits, planned[0], page, twin, usable[1] - weight_bytes - scratch)
    page, fixed = page - twin * bool(twins), weight_bytes + scratch + twins * twin
    pages = pool_pages(settings.context, slots, config.trained_context, page, fixed, usable)
    if pages > (most := _most_pages(dispatcher, planned, limits)):
        if settings.context:
            raise OutOfDeviceMemoryError(
                f"the KV cache is past this device's largest buffer; lower -c to {most * PAGE_TOKENS} or less"
            )
        pages = most
    limits = replace(limits, slots=slots, pages=pages + 1, twins=min(twins, pages + 1))
    try:
        models = [load_model(dispatcher, checkpoint, progress) for checkpoint in checkpoints]
        forwards = (  # a draft model keeps whole pages for all its layers
            Forward(dispatcher, model, replace(limits, twins=0) if index else limits, progress)
            for index, model in enumerate(models)
        )
        runners = [Runner(forward, config.vocabulary) for forward in forwards]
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
        kv_bytes=limits.pages * page + limits.twins * twin,
        parameters=sum(math.prod(tensor.shape) for tensor in checkpoints[0].tensors.values()),
    )
    pace = SoftwarePace(limits.tokens) if software else Pace.measure(runners[0].time_slice, limits.tokens, info.context)
    draft_cost = models[-1].weight_bytes / models[0].weight_bytes + DRAFT_OVERHEAD
    return Parts(info, checkpoints[0].metadata, runners[0], runners[1] if runners[1:] else None, draft_cost, pace)


def _within_allocations(dispatcher: Dispatcher, models: list[Model], limits: Limits) -> tuple[Limits, int]:
    """Narrows the step until each working buffer fits in one allocation. Also returns the bytes of them all."""
    largest = dispatcher.gpu.memory.max_allocation
    rows = max(min(limits.logit_rows, *(largest // (4 * model.head.rows) for model in models)), 1)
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
