"""Vulkan devices, memory, pipelines and command buffers. Knows no model and no kernel.

Importing this package needs no driver: the loader is opened on first use.
"""
