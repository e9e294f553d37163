"""Benchmarks, and the synthetic models that they run."""
