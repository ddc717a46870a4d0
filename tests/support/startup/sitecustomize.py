"""Runs in each Python that the tests start, which would spend a third of its start collecting."""

import atexit
import gc
import sys

gc.set_threshold(50_000)
atexit.register(gc.freeze)
# Only Selenium brings it, and every HTTP client would import it.
sys.modules["trio"] = None
