"""rollmill: sample once, keep everything, train many times.

The names in `__all__` are the whole public Python API. The subpackages are private.
"""

__version__ = "0.1.0"

__all__ = ["__version__"]
