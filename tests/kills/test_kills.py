"""A few of the kills of benchmarks/kills.py. The campaign checks the folder after each."""

import pytest

from support.kills.batches import JudgedBatches
from support.kills.campaign import AT_RANDOM, NeverReachedError
from support.kills.checks import MAX_LOST_S, GuaranteeError
from support.kills.scenarios import Counting, Episodes, Judged, Rounds, Training

DELETING = "a sealed segment is deleted, before"


def killed_at(campaign, *steps, wait_s=2.5):
    for where in steps:
        campaign.kill(where, wait_s=wait_s)
    campaign.finish()
    assert campaign.kills.total() >= len(steps)
    return campaign.counted


def test_kills_while_journalling_and_sealing(campaign):
    counted = killed_at(
        campaign(Counting),
        "run.json, half written",
        "a frame, half written",
        "a frame, ending in zeros",
        "a resume deletes an old segment, after",
        "Parquet, without its footer",
        "rollouts are moved in, after",
        "the manifest, half written",
        AT_RANDOM,
    )
    assert counted["ladder_moves"] > 2 and counted["lost"]


def test_kills_while_judging(campaign):
    steps = ("the judge is asked, after", "judgements are moved in, after", AT_RANDOM)
    assert killed_at(campaign(Judged), *steps)["in_flight"]


def test_kills_in_a_batch_run_bill_no_request_twice(campaign):
    steps = ("a batch is created, after", "a batch is charged, after", AT_RANDOM)
    assert killed_at(campaign(JudgedBatches), *steps, wait_s=0.5)["batches"]


def test_a_batch_that_is_not_found_again_is_noticed(campaign):
    faulty = campaign(JudgedBatches, "support.kills.parent:never_finds_a_batch")
    with pytest.raises(GuaranteeError, match="a batch is left running"):
        killed_at(faulty, "a batch is created, after")


def test_kills_in_mid_episode(campaign):
    steps = (AT_RANDOM, "a tool is called, after", "an ending is journalled, before")
    assert killed_at(campaign(Episodes, slow_share=0), *steps, wait_s=1.5)["in_flight"]


def test_an_episode_that_is_resumed_without_its_state_is_noticed(campaign):
    faulty = campaign(Episodes, "support.kills.parent:replays_nothing", slow_share=0)
    with pytest.raises(GuaranteeError, match=r"did not end well|state was not rebuilt"):
        killed_at(faulty, "an ending is journalled, before")


def test_kills_while_checkpointing_give_the_weights_of_an_unbroken_training(campaign):
    steps = ("a checkpoint, half written", "a checkpoint is read", "a policy, half written")
    assert killed_at(campaign(Training), *steps)["policies"]


def test_kills_between_the_stages_of_a_round(campaign):
    counted = killed_at(
        campaign(Rounds, slow_share=0),
        "an evaluation is sealed",
        "a policy is moved in, after",
        "a policy is loaded, after",
    )
    assert counted["policies"]


@pytest.mark.parametrize(
    ("fault", "steps", "noticed"),
    [
        ("journals_rarely", [AT_RANDOM], "before a kill was paid for again"),
        ("seals_again_under_a_new_number", [DELETING], "stored twice"),
        ("resumes_at_another_level", [DELETING], "the ladder is at"),
        ("forgets_what_was_spent", [DELETING], "spending is"),
    ],
)
def test_a_planted_fault_is_noticed(campaign, fault, steps, noticed):
    faulty = campaign(Counting, f"support.kills.parent:{fault}", slow_share=0)
    with pytest.raises(GuaranteeError, match=noticed):
        killed_at(faulty, *steps, wait_s=MAX_LOST_S + 1.2)  # even if the first answer is late


def test_a_step_that_is_never_reached_fails(campaign):
    class OneGroup(Counting):
        by_round = [1]

    with pytest.raises(NeverReachedError):
        campaign(OneGroup, slow_share=0).kill("a verdict is read")
