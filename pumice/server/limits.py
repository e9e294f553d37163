"""The most that one request may ask. docs/api.md lists these."""

MAX_BODY_BYTES = 16 << 20
MAX_WAITING_BYTES = 1 << 30  # of the bulky bodies that have not been parsed yet
MAX_NESTING = 64
MAX_ITEMS = 1 << 20  # in one list or object
MAX_MESSAGES = 20_000
MAX_STOP_STRINGS = 256
MAX_STOP_CHARACTERS = 1024
MAX_SCHEMA_BYTES = 1 << 20  # of one schema or grammar, and of all tools together
MAX_CHOICES = 1024  # prompts times n
MAX_BATCH_TOKENS = 4 << 20  # in the prompts of all choices together
MAX_UNREAD = 65_536  # tokens, and their alternatives, that a stream's reader may fall behind
