"""`rollmill import`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rollmill.flows.commands.shared import OutOptions, resume_hint
from rollmill.flows.display import Block, CommandOutput, TextTable, shell_path, suggestions
from rollmill.flows.options import Command, Options, argument, option

if TYPE_CHECKING:
    from rollmill.pipeline.datasets.importer.importer import ImportOptions

_HAVE = {
    "with_text": "a prompt and a reply as text",
    "with_tokens": "token ids",
    "with_logprobs": "log-probabilities",
    "with_verdict": "a verdict, right or wrong",
    "with_tool_calls": "tool calls",
}


class FileOptions(Options):
    columns: dict[str, Any] | None = option(
        "your name for a column, such as prompt=Question", "OURS=YOURS"
    )
    plain_text: bool = option("join a text prompt and reply with no chat template", default=False)
    correct_from: float | None = option(
        "scores from this one up are right (default: a group file's only rank a group)",
        "SCORE",
    )
    encoding: str | None = option("such as utf-8 or windows-1250 (default: detected)", "NAME")
    split: str | None = option("train, validation, test or all, if there are several", "NAME")
    config: str | None = option("a dataset's configuration", "NAME")
    sheet: str | None = option("a workbook's sheet", "NAME")
    skip_bad_lines: bool = option("leave them out, instead of stopping", default=False)

    def import_options(self, file: str) -> ImportOptions:
        from rollmill.pipeline.datasets.importer.importer import ImportOptions

        return ImportOptions(
            file=file,
            columns={ours: str(theirs) for ours, theirs in (self.columns or {}).items()},
            plain_text=self.plain_text,
            correct_from=self.correct_from,
            encoding=self.encoding or None,
            split=self.split or None,
            config=self.config or None,
            sheet=self.sheet or None,
            skip_bad_lines=self.skip_bad_lines,
        )


class ImportCommand(FileOptions, OutOptions, Command):
    """Make a run of conversations, SFT or preference data, or Atropos's files."""

    command = "import"
    examples = (
        "conversations.jsonl --out runs/imported",
        "groups.jsonl --model Qwen/Qwen3-4B --correct-from 1 --temperature 1",
    )
    has_json = True

    file: str = argument("FILE", "a file, folder or quoted glob")
    model: str | None = option(
        "the model that sampled; its tokenizer decodes groups that have no text", "MODEL"
    )
    env: str | None = option("for the column env (default: the kind of file)", "NAME")
    temperature: float | None = option("that of the sampling, for GRPO", "T")

    def execute(self) -> CommandOutput:
        from rollmill.pipeline.datasets.importer.importer import import_file
        from rollmill.pipeline.run.opening import folder_for
        from rollmill.pipeline.store.run_settings import Invocation

        options = replace(
            self.import_options(self.file),
            model=self.model or None,
            env=self.env or None,
            temperature=self.temperature,
        )
        folder = folder_for(self.out, Invocation("import"))
        with resume_hint(folder):
            counts = import_file(options, folder)
        blocks = _summary(counts, shell_path(folder.path))
        return CommandOutput(blocks, dict(counts), out=folder.path)


def _summary(counts: dict[str, int], run: str) -> list[Block]:
    rollouts = counts["rollouts"]
    blocks: list[Block] = [
        f"Imported {rollouts:,} rollouts in {counts['groups']:,} groups to {run}. "
        f"Groups with different scores, which GRPO and DPO learn from: {counts['kept_groups']:,}.",
        TextTable(
            ["with", "rollouts"],
            [[words, f"{counts.get(key, 0):,}"] for key, words in _HAVE.items()],
        ),
    ]
    if counts["skipped_lines"]:
        blocks.append(f"Bad lines that were skipped: {counts['skipped_lines']:,}.")
    if unscored := counts.get("demonstrations"):
        blocks.append(
            f"Conversations without a score, which are taken for right, as demonstrations: "
            f"{unscored:,}."
        )
    if counts["with_text"] < rollouts:
        blocks.append("For the text of the others, import into a new folder with --model.")
    if counts["with_verdict"] + 2 * counts.get("pairs", 0) < rollouts:
        blocks.append(
            "The scores only rank each group's rollouts, so there is no pass rate, and SFT takes "
            "those above their group's mean. --correct-from SCORE says which are right."
        )
    shape = "sft" if counts["with_text"] else "atropos"
    steps = [f"query {run} drop_reasons", f"export {run} --format {shape} --out {shape}.jsonl"]
    return [*blocks, "Next:", suggestions(steps)]
