import pytest


@pytest.fixture
def generate(cli, on_server):
    """Counts letters on the scripted server. Each keyword is a setting of the policy."""

    def run(groups, *arguments, code=0, **fields):
        own = [word for item in fields.items() for word in ("--set", "policy.{}={}".format(*item))]
        return cli(
            "generate", *on_server, "--out=run", "--groups", groups, *arguments, *own, code=code
        )

    return run
