"""An OpenAI-compatible LLM server for any Vulkan GPU."""
