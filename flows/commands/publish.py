"""`rollmill publish`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rollmill.flows.display import Block, CommandOutput, TextTable, shell_path, suggestions
from rollmill.flows.options import Command, argument, option

if TYPE_CHECKING:
    from rollmill.pipeline.datasets.publish.publish import PublishResult


class PublishCommand(Command):
    """Put a run, or a policy, on the Hugging Face Hub."""

    command = "publish"
    examples = (
        "runs/first me/letters --dry-run preview",
        "runs/first me/letters --public --license apache-2.0",
        "runs/trained me/letter-counter --policy",
    )
    has_json = True

    run: str = argument("RUN", "a run folder, a policy's folder, or RUN:best")
    name: str = argument("OWNER/NAME", "the repository; made if it is new")
    dry_run: str | None = option("write the same files to this folder, and upload nothing", "DIR")
    public: bool = option("let anyone read it (default: private)", default=False)
    policy: bool = option("publish the run's newest policy, not its data", default=False)
    license: str | None = option("your licence for it, by the Hub's id, such as mit", "ID")
    include_removed: bool = option("also the rows that curation removed", default=False)
    no_evals: bool = option("leave out held-out tasks and their answers", default=False)
    columns: list[str] | None = option(
        "also this column of your tasks, which no prompt has", "NAME"
    )
    shard_mb: float = option("a shard's size", "N", default=256)

    def execute(self) -> CommandOutput:
        from rollmill.pipeline.datasets.publish.publish import publish

        result = publish(
            self.run,
            self.name,
            dry_run=self.dry_run,
            public=self.public,
            policy=self.policy,
            licence=self.license,
            include_removed=self.include_removed,
            evals=not self.no_evals,
            columns=self.columns or (),
            shard_mb=self.shard_mb,
        )
        return _summary(result, public=self.public)


def _summary(result: PublishResult, *, public: bool) -> CommandOutput:
    from tqdm import tqdm

    figures: dict[str, Any] = {"name": result.name, "kind": result.kind, "private": not public}
    if contents := result.contents:
        figures |= {"rows": contents.rows, "removed_left_out": contents.removed_left_out}
    amount = f"{len(result.files)} files, {tqdm.format_sizeof(result.bytes, 'B')}"
    if result.folder:
        figures["out"], place = str(result.folder), shell_path(result.folder)
        headline = f"Wrote the {result.kind} to {place}: {amount}. Nothing was uploaded."
    else:
        figures |= {"commit": result.commit, "url": result.url}
        place, who = f"hf://datasets/{result.name}", "public" if public else "private"
        headline = f"Published the {who} {result.kind} {result.url}: {amount}."
    figures |= {"files": result.files, "bytes": result.bytes, "deleted": result.deleted}
    if result.deleted:
        headline += f" Deleted {len(result.deleted)} files of an earlier publication."
    blocks = [headline, *_contents(result), *_about_sources(result)]
    if result.kind == "dataset":
        lines = [f"query {place} pass_rate"] * bool(contents and contents.opening.is_scored)
        lines.append(f"train {place} --algo sft{result.model_flag}")
        blocks += ["Next:", suggestions(lines)]
    return CommandOutput(blocks, figures, out=result.folder)


def _contents(result: PublishResult) -> list[Block]:
    if result.contents is None:
        return []
    rows, left_out = result.contents.rows, result.contents.removed_left_out
    notes = [f"There is no {own} config: {why}." for own, why in result.missing_configs.items()]
    if left_out:
        notes.append(f"Left out the {left_out:,} rows that curation removed.")
    if withheld := result.contents.withheld_columns:
        names = ", ".join(withheld)
        notes.append(f"Left out these columns of the tasks: {names}. --columns NAME adds one.")
    notes.append(f"The default config is {result.contents.opening.config}.")
    if "evals" in rows:
        notes.append("It includes held-out tasks and their answers; --no-evals leaves them out.")
    return [TextTable(["folder", "rows"], [[own, f"{n:,}"] for own, n in rows.items()]), *notes]


def _about_sources(result: PublishResult) -> list[Block]:
    notes: list[Block] = []
    if result.without_licence:
        notes.append(f"The card gives no licence for: {'; '.join(result.without_licence)}.")
    if local := result.local_models:
        use = "loads an adapter" if result.kind == "model" else "trains on it"
        notes.append(
            f"The model was a local folder, so only its name, {local[0]}, is published. "
            f"Whoever {use} must supply that model."
        )
    return notes
