import sys  # forwarded

from rollmill.pipeline.store import run_settings

sys.modules[__name__] = run_settings
