"""`rollmill report`."""

from pathlib import Path

from rollmill.flows.display import Block
from rollmill.flows.jobs.outcome import Outcome
from rollmill.flows.typed import shown
from rollmill.pipeline.datasets.report.report import write_report


def job(
    run: str | Path, *, out: str | Path | None = None, groups: int = 200, seed: int = 0
) -> Outcome:
    """Writes one HTML file on a run or a published dataset: findings, charts and sampled groups.

    `out` is NAME-report.html in the current folder unless given, and replaces only an earlier
    report. The page's browser holds at most `groups` groups, chosen by `seed`.
    """
    report, file = write_report(run, out, groups=groups, seed=seed)
    blocks: list[Block] = [
        f"{one.severity.capitalize()}: {one.title}. {one.evidence} {one.advice}".rstrip()
        for one in report.findings
    ]
    if not blocks:
        blocks.append("Nothing looks wrong." if report.passed else "Too little data to judge.")
    if report.curation:
        blocks.insert(0, report.curation)
    if report.in_progress:
        blocks.append("The run is in progress, or was stopped. Repeat this command for newer rows.")
    size = file.stat().st_size
    blocks.append(f"Wrote {shown(file)} ({size / 1e6:.1f} MB). Open it in a browser.")
    fields = ("name", "severity", "title", "evidence", "advice")
    figures = {
        "out": str(file),
        "bytes": size,
        "in_progress": report.in_progress,
        "findings": [{key: getattr(one, key) for key in fields} for one in report.findings],
        "passed": report.passed,
        "sections": [section.name for section in report.sections],
        "groups_shown": len(report.sample.groups),
        "groups": sum(report.sample.totals.values()),
    }
    return Outcome(blocks, figures, out=file)
