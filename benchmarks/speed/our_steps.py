"""rollmill's side: a step is a round of the real `run` flow, which is held between rounds."""

from unittest import mock

import polars as pl

import rollmill
from rollmill.pipeline.run.rounds import Rounds
from rollmill.pipeline.run.train import trained_in
from speed import model_work
from speed.model_turns import Turns
from speed.model_work import Work


def fields_of(work: Work) -> dict[str, object]:
    fields = {
        "env.name": "speed.mixed_letters:MixedLetters",
        "env.thinking": "optional",
        "filter.min_pass_rate": 0,
        "filter.max_pass_rate": 1,
        "sampling.max_tokens": work.max_tokens,
        "sampling.prefill": model_work.PREFILL,
        "sampling.temperature": model_work.TEMPERATURE,
        "train.enabled": work.trains,
        "train.batch_size": work.rollouts,
        "train.learning_rate": model_work.LEARNING_RATE,
        "train.lora_rank": model_work.LORA_RANK,
        "train.lora_alpha": model_work.LORA_ALPHA,
        "train.lora_layers": ["all-linear"],
        "train.kl_weight": 0,
        "train.gradient_checkpointing": False,
        "take_turns": False,
        "max_staleness": 0,
    }
    for section in ("policy", "train"):
        fields |= {f"{section}.device": work.device, f"{section}.dtype": "float32"}
    if work.micro_batch_tokens:
        fields["train.micro_batch_tokens"] = work.micro_batch_tokens
    return fields


def main(turns: Turns) -> None:
    work = turns.work

    def load_first(plan: Rounds) -> bool:
        plan._ahead = 0  # or, with no training, the next round would be sampled off the clock
        engine = plan._context.engines.by_role["policy"]
        if work.fills_limit:
            engine.format.stop_ids = frozenset()
        plan._context.start_engines()
        turns.loaded()
        return False

    def finish_and_wait(plan: Rounds, number: int, finish=Rounds.finish) -> None:
        finish(plan, number)
        context = plan._context
        context.start_engines()  # the step ends when the new policy can be sampled from
        turns.stop_clock()
        rows = pl.read_parquet(context.folder.parts("rollouts", number))
        if work.trains:
            [update] = trained_in(context, number).steps
            assert update["rollouts"] == len(rows)
        turns.report(rows["prompt_token_ids"].to_list(), rows["completion_tokens"].sum())

    with mock.patch.multiple(
        Rounds,
        evaluates_at_start=load_first,
        evaluates_after=lambda *_: False,
        finish=finish_and_wait,
    ):
        rollmill.run(
            "letter-counting",
            small=True,
            model=work.model,
            rounds=work.steps,
            groups=work.groups,
            group_size=model_work.GROUP_SIZE,
            level=model_work.LEVEL,
            seed=model_work.SEED,
            set=fields_of(work),
        )


if __name__ == "__main__":
    main(Turns())
