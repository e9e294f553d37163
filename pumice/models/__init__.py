"""Model files, and the architectures that turn them into ops."""
