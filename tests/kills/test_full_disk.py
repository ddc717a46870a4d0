"""The disk fills at a named step, is still full at the next start, and then has room again."""

import re

from support.kills.scenarios import Counting, Judged, Training


def survives(campaign, *steps):
    for where, nth in steps:
        for output in campaign.fill_disk(where, nth):
            assert output.count("rollmill: ") == 1, output
            message = output.partition("rollmill: ")[2]
            assert re.search("No space left|File too large|disk is full", message), message
            assert message.count("\n") == 1, message
    campaign.finish()


def test_a_full_disk_while_journalling_and_sealing(campaign):
    survives(
        campaign(Counting, slow_share=0),
        ("run.json", 1),
        ("a frame is appended, before", 3),
        ("Parquet", 4),
        ("the manifest", 2),
    )


def test_a_full_disk_while_judging(campaign):
    survives(campaign(Judged, slow_share=0), ("the judge is asked, after", 40))


def test_a_full_disk_while_training(campaign):
    survives(
        campaign(Training),
        ("a training's job", 1),
        ("log-probabilities are recorded, before", 1),
        ("a checkpoint", 3),
        ("a policy", 1),
    )
