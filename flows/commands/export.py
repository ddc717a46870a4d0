"""`rollmill export`."""

from __future__ import annotations

from dataclasses import fields
from typing import TYPE_CHECKING

from rollmill.flows.commands.shared import RunsArgument
from rollmill.flows.display import Block, CodeBlock, CommandOutput, TextTable, shell_path
from rollmill.flows.options import REQUIRED, Command, option
from rollmill.pipeline.datasets.export.options import FORMATS, THINKING, ExportOptions

if TYPE_CHECKING:
    from rollmill.pipeline.datasets.export.export import ExportResult

_UNITS = {"dpo": "pair", "grpo": "prompt", "verl": "prompt", "atropos": "group", "tasks": "task"}


class ExportCommand(RunsArgument, Command):
    """Write runs as a file for TRL, verl or Atropos, or as your own table with the results."""

    command = "export"
    examples = (
        "runs/first --format sft --out sft.parquet",
        "runs/first runs/second --format dpo --thinking strip --validation 0.05 --out dpo.jsonl",
        "runs/first --format table --where passed --out answers.xlsx",
        "runs/first --format tasks --where 'pass_rate BETWEEN 0.1 AND 0.6' --out middle.jsonl",
    )
    has_json = True

    format: str = option("the shape of the rows", choices=FORMATS, default=REQUIRED)
    out: str = option(
        "NAME.parquet or NAME.jsonl; for table and tasks, also .csv or .xlsx",
        "FILE",
        default=REQUIRED,
    )
    where: list[str] | None = option(
        "only rows that meet this condition on your columns, the fields, passed, pass_rate, "
        "samples or the columns of rollouts",
        "SQL",
    )
    validation: float = option(
        "put this share of the prompts in NAME.validation.parquet or .jsonl", "SHARE", default=0.0
    )
    thinking: str | None = option(
        "of the replies (default: keep; for table, strip)", choices=THINKING
    )
    explode: str | None = option("for table: a row for each item of this list field", "FIELD")
    columns: list[str] | None = option(
        "for table: also these, such as reasoning,passed,rollout_id,error", "NAMES"
    )
    with_removed: bool = option("for table and tasks: also what curate removed", default=False)
    verbatim: bool = option(
        "for table as CSV: put no ' before text that a spreadsheet would run", default=False
    )
    all_groups: bool = option(
        "for grpo, verl and atropos: also the groups that the filter dropped", default=False
    )
    pass_score: float | None = option(
        "for sft, kto and --where: a row is correct from this score up, 0 to 1",
        "X",
    )
    min_margin: float = option(
        "for dpo: the least difference between a pair's scores", "X", default=0.0
    )
    pairs_per_task: int = option("for dpo: the most pairs with one prompt", "N", default=1)
    data_source: str | None = option("for verl: selects its reward function (default: env)", "NAME")
    overwrite: bool = option("replace files that exist", default=False)

    def options(self) -> ExportOptions:
        return ExportOptions(**{f.name: getattr(self, f.name) for f in fields(ExportOptions)})

    def execute(self) -> CommandOutput:
        from rollmill.pipeline.datasets.export.export import export
        from rollmill.pipeline.paths import expanded
        from rollmill.pipeline.store.sources import open_sources

        sources, out = open_sources(self.runs), expanded(self.out).absolute()
        done = export(sources, out, self.options(), overwrite=self.overwrite)
        figures = {
            "format": self.format,
            "rollouts": done.counts.read,
            "rows": done.rows,
            "files": {name: str(file) for name, file in done.files.items()},
            "left_out": dict(sorted(done.counts.left_out.items())),
        } | ({"unsampled": done.counts.unsampled} if self.format in ("table", "tasks") else {})
        return CommandOutput(_summary(done, self.format), figures, out=done.files["train"])


def _summary(done: ExportResult, format: str) -> list[Block]:
    unit = _UNITS.get(format, "row")
    written = " and ".join(
        f"{count:,} {unit}{'s' * (count != 1)} to {shell_path(done.files[name])}"
        for name, count in done.rows.items()
    )
    blocks: list[Block] = [f"Read {done.counts.read:,} rollouts, and wrote {written}"]
    if left_out := done.left_out:
        rows = [[words, f"{count:,}"] for words, count in left_out]
        blocks.append(TextTable(["left out", "tasks" if format == "tasks" else "rollouts"], rows))
    if format not in ("verl", "atropos", "table", "tasks"):
        kind = "json" if done.files["train"].suffix.lower() == ".jsonl" else "parquet"
        files = {name: str(file) for name, file in done.files.items()}
        code = [f"datasets.load_dataset({kind!r}, data_files={files!r}{_features(done, kind)})"]
        if format == "sft" and done.has_turns:
            code.append("trl.SFTConfig(assistant_only_loss=True)")
        blocks += [f"For TRL's {format.upper()}Trainer:", CodeBlock(code)]
    return blocks


def _features(done: ExportResult, kind: str) -> str:
    """`datasets` would guess them from a JSON file's first rows, which may call no tool."""
    if kind != "json" or "tools" not in done.schema.names:
        return ""
    plain = {"tools": "datasets.Value('string')", "label": "datasets.Value('bool')"}
    types = (f"{n}={plain.get(n, 'datasets.List(datasets.Json())')}" for n in done.schema.names)
    return f", features=datasets.Features({', '.join(types)})"
