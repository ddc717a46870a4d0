"""`rollmill import`."""

import shlex
from pathlib import Path

from rollmill.flows.display import Block, Commands, Table
from rollmill.flows.jobs.outcome import Outcome
from rollmill.flows.typed import program, shown
from rollmill.pipeline.datasets.importer.importer import ImportOptions, import_file
from rollmill.pipeline.run.opening import folder_for
from rollmill.pipeline.store.run_settings import Invocation

_HAVE = {
    "with_text": "a prompt and a reply as text",
    "with_tokens": "token ids",
    "with_logprobs": "log-probabilities",
    "with_verdict": "a verdict, right or wrong",
}


def job(
    file: str | Path,
    *,
    out: str | Path | None = None,
    model: str | Path | None = None,
    env: str | None = None,
    correct_from: float | None = None,
    temperature: float | None = None,
    skip_bad_lines: bool = False,
    encoding: str | None = None,
    split: str | None = None,
) -> Outcome:
    """Makes a run of Atropos's group files or letter-counting dumps.

    Args:
        file: A file, folder or glob.
        out: The run folder; the same one resumes. Default: a new one under `runs/`.
        model: The model that sampled. Its tokenizer decodes groups that have no text.
        env: For the column `env`. Default: `atropos` or `letter-counting`.
        correct_from: A group file's scores from this one up are right. Default: they only rank
            the rollouts of a group.
        temperature: That of the sampling, which GRPO needs to know.
        skip_bad_lines: Leave them out, instead of stopping at the first.
        encoding: That of the files, such as `windows-1250`. Default: detected.
        split: `train`, `validation`, `test` or `all`, where the files are of several splits.
    """
    request = ImportOptions(
        file=str(file),
        model=str(model) if model else None,
        env=env or None,
        correct_from=correct_from,
        temperature=temperature,
        skip_bad_lines=skip_bad_lines,
        encoding=encoding or None,
        split=split or None,
    )
    folder = folder_for(out, Invocation("import"))
    try:
        counts = import_file(request, folder)
    except KeyboardInterrupt:
        hint = f"To resume, repeat the command with --out {shlex.quote(str(folder.path))}"
        raise KeyboardInterrupt(hint if folder.is_run() else "") from None
    return Outcome(_summary(counts, shown(folder.path)), dict(counts), out=folder.path)


def _summary(counts: dict[str, int], run: str) -> list[Block]:
    rollouts = counts["rollouts"]
    blocks: list[Block] = [
        f"Imported {rollouts:,} rollouts in {counts['groups']:,} groups to {run}. "
        f"Groups with different scores, which GRPO and DPO learn from: {counts['kept_groups']:,}.",
        Table(["with", "rollouts"], [[words, f"{counts[key]:,}"] for key, words in _HAVE.items()]),
    ]
    if counts["skipped_lines"]:
        blocks.append(f"Bad lines that were skipped: {counts['skipped_lines']:,}.")
    if counts["with_text"] < rollouts:
        blocks.append("For the text of the others, import into a new folder with --model.")
    if counts["with_verdict"] < rollouts:
        blocks.append(
            "The scores only rank each group's rollouts, so there is no pass rate, and SFT takes "
            "those above their group's mean. --correct-from SCORE says which are right."
        )
    shape = "sft" if counts["with_text"] else "atropos"
    steps = [f"query {run} drop_reasons", f"export {run} --format {shape} --out {shape}.jsonl"]
    return [*blocks, "Next:", Commands([f"{program()} {step}" for step in steps])]
