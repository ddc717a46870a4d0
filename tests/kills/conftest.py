import sys
from contextlib import ExitStack, closing

import pytest

from support.kills.campaign import Campaign
from support.kills.launcher import Launcher


@pytest.fixture(scope="package")
def launcher_for(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the harness adopts orphans and mounts disks as Linux does")
    launchers = {}
    with ExitStack() as cleanup:

        def get(modules):
            if modules not in launchers:
                own = Launcher(tmp_path_factory.mktemp("kills"), modules, small_disk=True)
                launchers[modules] = cleanup.enter_context(closing(own))
            return launchers[modules]

        yield get


@pytest.fixture
def campaign(launcher_for, tmp_path):
    with ExitStack() as cleanup:

        def begin(kind, *patches, **options):
            scenario = cleanup.enter_context(closing(kind(tmp_path, 0, **options)))
            launcher = launcher_for(scenario.modules)
            cleanup.callback(launcher.clear)
            return Campaign(scenario, launcher, 0, patches)

        yield begin
