"""The errors that users are meant to read."""


class PumiceError(Exception):
    """A fault in the user's files, flags, request or machine. Its message is one line that names the cause."""


class OutOfDeviceMemoryError(PumiceError):
    """The device refused an allocation."""


class DeviceLostError(PumiceError):
    """The driver gave up on the device; nothing on it can be used again."""


class BufferTooLargeError(OutOfDeviceMemoryError):
    """One buffer is past the largest allocation, however much memory is free."""
