"""The shape of everything that a run folder stores."""

FORMAT_VERSION = 2
