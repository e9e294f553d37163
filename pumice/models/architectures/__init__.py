"""One short file per architecture, by its `general.architecture` name."""

from collections.abc import Callable

from pumice.dispatcher.matrices import WeightLayout
from pumice.models.architectures import deci, deepseek2, gemma3, gemma4, gpt_oss, llama, mistral3, phi3, qwen, qwen35
from pumice.models.checkpoint import Checkpoint
from pumice.models.model import Model
from pumice.models.reader import Reader

ARCHITECTURES: dict[str, Callable[[Reader], Model]] = {
    "llama": llama.build,
    "qwen2": qwen.build,
    "qwen3": qwen.build,
    "qwen3moe": qwen.build,
    "qwen35": qwen35.build,
    "qwen35moe": qwen35.build,
    "gpt-oss": gpt_oss.build,
    "gemma3": gemma3.build,
    "gemma4": gemma4.build,
    "phi3": phi3.build,
    "mistral3": mistral3.build,
    "deci": deci.build,
    "deepseek2": deepseek2.build,
}


def build_model(checkpoint: Checkpoint, layout: WeightLayout) -> Model:
    """Lays the weights out, without reading the matrices."""
    reader = Reader(checkpoint, layout)
    if reader.architecture not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise reader.fault(f"the architecture {reader.architecture[:40]!r} is not supported; these are: {known}")
    model = ARCHITECTURES[reader.architecture](reader)
    reader.refuse_the_rest()
    windows = [heads.window for heads in model.caches]
    model.window = 0 if all(windows) else max(windows)
    return model
