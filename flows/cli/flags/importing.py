"""`rollmill import`."""

from rollmill.flows.cli.flags import shared


def add(command: shared.NewCommand) -> None:
    importing = command(
        "import",
        "make a run of Atropos's group files or letter-counting dumps",
        "groups.jsonl --out runs/imported",
        "groups.jsonl --model Qwen/Qwen3-4B --correct-from 1 --temperature 1",
    )
    flag = importing.add_argument
    flag("file", metavar="FILE", help="a file, folder or quoted glob")
    shared.folder(importing)
    flag("--model", help="the model that sampled; its tokenizer decodes groups that have no text")
    flag("--env", metavar="NAME", help="for the column env (default: atropos or letter-counting)")
    flag(
        "--correct-from",
        type=float,
        metavar="SCORE",
        help="a group file's scores from this one up are right (default: they only rank a group)",
    )
    flag("--temperature", type=float, metavar="T", help="that of the sampling, for GRPO")
    flag("--encoding", metavar="NAME", help="such as utf-8 or windows-1250 (default: detected)")
    flag("--split", metavar="NAME", help="train, validation, test or all, if there are several")
    flag("--skip-bad-lines", action="store_true", help="leave them out, instead of stopping")
    shared.as_json(importing)
