import os
import shutil

import pytest

# CI installs it, so there its absence is a failure.
needs_sandbox = pytest.mark.skipif(
    not shutil.which("bwrap") and not os.environ.get("CI"), reason="bubblewrap is not installed"
)
