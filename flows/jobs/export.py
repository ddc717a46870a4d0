"""`rollmill export`."""

from collections.abc import Sequence
from pathlib import Path

from rollmill.flows.display import Block, Commands, Table
from rollmill.flows.jobs.outcome import Outcome
from rollmill.flows.typed import shown
from rollmill.pipeline.datasets.export.export import ExportResult, export
from rollmill.pipeline.datasets.export.options import ExportOptions
from rollmill.pipeline.paths import expanded
from rollmill.pipeline.store.sources import open_sources

_UNITS = {"dpo": "pair", "grpo": "prompt", "verl": "prompt", "atropos": "group"}


def job(
    runs: str | Path | Sequence[str | Path],
    *,
    format: str,
    out: str | Path,
    validation: float = 0.0,
    thinking: str = "keep",
    all_groups: bool = False,
    min_margin: float = 0.0,
    pairs_per_task: int = 1,
    data_source: str | None = None,
    overwrite: bool = False,
) -> Outcome:
    """Writes runs as one file for another trainer, with the rows that rollmill's own would take.

    Args:
        runs: Run folders, or `hf://datasets/OWNER/NAME`.
        format: `sft`, `dpo`, `kto`, `grpo`, `verl` or `atropos`.
        out: `NAME.parquet` or `NAME.jsonl`.
        validation: The share of the prompts that goes to `NAME.validation.parquet` or `.jsonl`.
        thinking: `keep` or `strip` the replies' thinking.
        all_groups: For grpo, verl and atropos: also the groups that the filter dropped.
        min_margin: For dpo: the least difference between a pair's scores.
        pairs_per_task: For dpo: the most pairs with one prompt.
        data_source: For verl, which selects a reward function by it. Default: the environment.
        overwrite: Replace files that exist.
    """
    options = ExportOptions(
        format=format,
        validation=validation,
        thinking=thinking,
        all_groups=all_groups,
        min_margin=min_margin,
        pairs_per_task=pairs_per_task,
        data_source=data_source,
    )
    sources = open_sources([runs] if isinstance(runs, str | Path) else runs)
    done = export(sources, expanded(out).absolute(), options, overwrite=overwrite)
    figures = {
        "format": format,
        "rollouts": done.counts.read,
        "rows": done.rows,
        "files": {name: str(file) for name, file in done.files.items()},
        "left_out": dict(sorted(done.counts.left_out.items())),
    }
    return Outcome(_summary(done, format), figures, out=done.files["train"])


def _summary(done: ExportResult, format: str) -> list[Block]:
    unit = _UNITS.get(format, "row")
    written = " and ".join(
        f"{count:,} {unit}{'s' * (count != 1)} to {shown(done.files[name])}"
        for name, count in done.rows.items()
    )
    blocks: list[Block] = [f"Read {done.counts.read:,} rollouts, and wrote {written}"]
    if left_out := done.left_out:
        rows = [[words, f"{count:,}"] for words, count in left_out]
        blocks.append(Table(["left out", "rollouts"], rows))
    if format not in ("verl", "atropos"):
        kind = "json" if done.files["train"].suffix.lower() == ".jsonl" else "parquet"
        files = {name: str(file) for name, file in done.files.items()}
        load = f"datasets.load_dataset({kind!r}, data_files={files!r})"
        blocks += [f"For TRL's {format.upper()}Trainer:", Commands([load])]
    return blocks
