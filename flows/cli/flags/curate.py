"""`rollmill curate`."""

from rollmill.flows.cli.flags import shared


def add(command: shared.NewCommand) -> None:
    curate = command(
        "curate",
        "make a cleaned run from one or several, in which every removed row says why",
        "runs/first --out runs/clean",
        "runs/a runs/b --exact-duplicates --near-duplicates --max-per-task 4",
        "runs/first --overlap gsm8k-test.jsonl --where 'level >= 3' --balance level",
        "runs/first --overlap '{path: openai/gsm8k, config: main, split: test}'",
        "runs/first --recipe curation.yaml",
    )
    curate.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run folder, or hf://datasets/OWNER/NAME"
    )
    curate.add_argument("--recipe", help="a YAML file with a `curate:` section; flags add to it")
    curate.add_argument("--out", metavar="DIR", help="the new run folder (default: under runs/)")
    shared.add(curate, shared.fields, shared.as_json)
    steps = curate.add_argument_group(
        "steps, in their order",
        "With none: those in the first run's recipe, else --cut-off --looping --copied-groups.",
    )

    def switch(flag: str, removes: str) -> None:
        steps.add_argument(flag, action="store_true", default=None, help=f"remove {removes}")

    def limit(flag: str, effect: str) -> None:
        steps.add_argument(flag, type=int, metavar="N", help=effect)

    steps.add_argument(
        "--where", action="append", metavar="SQL", help="what a row must meet to stay; repeatable"
    )
    steps.add_argument("--min-pass-rate", type=float, metavar="P", help="remove harder tasks")
    steps.add_argument("--max-pass-rate", type=float, metavar="P", help="remove easier tasks")
    steps.add_argument(
        "--overlap",
        action="append",
        metavar="FILE",
        help="remove what overlaps this evaluation set, a file or Hub dataset; repeatable",
    )
    switch("--cut-off", "replies that reached the token limit")
    limit("--max-reply-tokens", "remove replies with more tokens")
    limit("--max-reply-chars", "remove replies with more characters")
    switch("--looping", "replies that mostly repeat themselves")
    switch("--copied-groups", "whole groups that repeat another; safe for GRPO")
    switch("--exact-duplicates", "rows that repeat a prompt and reply, within a group too")
    switch("--near-duplicates", "rows whose reply is nearly an earlier one")
    steps.add_argument(
        "--similarity", type=float, metavar="S", help="of near duplicates (default: 0.8)"
    )
    limit("--max-groups-per-task", "leave at most N groups with one prompt")
    limit("--max-per-task", "leave at most N rollouts with one prompt")
    steps.add_argument(
        "--balance",
        action="append",
        choices=["level", "env"],
        help="leave equally many groups of each; repeatable",
    )
