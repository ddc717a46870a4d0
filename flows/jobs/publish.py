"""`rollmill publish`."""

from pathlib import Path
from typing import Any

from tqdm import tqdm

from rollmill.flows.display import Block, Commands, Table
from rollmill.flows.jobs.outcome import Outcome
from rollmill.flows.typed import program, shown
from rollmill.pipeline.datasets.publish.publish import PublishResult, publish


def job(
    run: str | Path,
    name: str,
    *,
    dry_run: str | Path | None = None,
    public: bool = False,
    policy: bool = False,
    license: str | None = None,
    include_removed: bool = False,
    no_evals: bool = False,
    shard_mb: float = 256,
) -> Outcome:
    """Publishes a run as the Hugging Face dataset `name` (OWNER/NAME), or a policy as a model.

    `run` is a run folder or a policy's folder; with `policy`, a run stands for its newest policy.
    The repository is private unless `public`. With `dry_run`, the same files go to that folder and
    nothing is uploaded. Rows that curation removed are left out unless `include_removed`, and
    `no_evals` leaves out the held-out tasks. `license` is the Hub's id of your own licence.
    """
    result = publish(
        run,
        name,
        dry_run=dry_run,
        public=public,
        policy=policy,
        licence=license,
        include_removed=include_removed,
        evals=not no_evals,
        shard_mb=shard_mb,
    )
    figures: dict[str, Any] = {"name": result.name, "kind": result.kind, "private": not public}
    if contents := result.contents:
        figures |= {"rows": contents.rows, "removed_left_out": contents.removed_left_out}
    amount = f"{len(result.files)} files, {tqdm.format_sizeof(result.bytes, 'B')}"
    if result.folder:
        figures["out"], place = str(result.folder), shown(result.folder)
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
        lines = [f"query {place} pass_rate", f"train {place} --algo sft{result.model_flag}"]
        blocks += ["Next:", Commands([f"{program()} {line}" for line in lines])]
    return Outcome(blocks, figures, out=result.folder)


def _contents(result: PublishResult) -> list[Block]:
    if result.contents is None:
        return []
    rows, left_out = result.contents.rows, result.contents.removed_left_out
    notes = [f"There is no {own} config: {why}." for own, why in result.missing_configs.items()]
    if left_out:
        notes.append(f"Left out the {left_out:,} rows that curation removed.")
    if "evals" in rows:
        notes.append("It includes held-out tasks and their answers; --no-evals leaves them out.")
    return [Table(["folder", "rows"], [[own, f"{n:,}"] for own, n in rows.items()]), *notes]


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
