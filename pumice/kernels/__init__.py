"""GLSL kernels, their SPIR-V, what each needs and takes, and NumPy references. No Vulkan here."""
