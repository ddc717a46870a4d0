"""The largest input that is accepted, far above real use. docs/limits.md lists these."""

RESPONSE_BYTES = 1 << 29
REPLY_CHARS = 1 << 23
