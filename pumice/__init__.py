"""An OpenAI-compatible LLM server for any Vulkan GPU."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pumice.llm import LLM

__all__ = ["LLM"]


def __getattr__(name: str) -> object:
    """Every process imports this package, and only users' programs need the server's libraries with it."""
    if name != "LLM":
        raise AttributeError(f"module 'pumice' has no attribute {name!r}")
    from pumice.llm import LLM

    return LLM
