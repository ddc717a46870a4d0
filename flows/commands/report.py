"""`rollmill report`."""

from rollmill.flows.display import Block, CommandOutput, shell_path
from rollmill.flows.options import Command, argument, option


class ReportCommand(Command):
    """Write one offline HTML page: what looks wrong, charts, and sampled groups."""

    command = "report"
    examples = (
        "runs/first",
        "runs/first --out first.html --groups 500",
        "hf://datasets/OWNER/NAME",
    )
    has_json = True

    run: str = argument("RUN", "a run folder, even one in progress, or a published dataset")
    out: str | None = option(
        "only an earlier report is replaced (default: the run's name, with -report.html)",
        "FILE.html",
    )
    groups: int = option("the most groups in the browser; 0 for none", "N", default=200)
    seed: int = option("chooses those groups", "N", default=0)

    def execute(self) -> CommandOutput:
        from rollmill.pipeline.datasets.report.report import write_report

        report, file = write_report(self.run, self.out, groups=self.groups, seed=self.seed)
        blocks: list[Block] = [
            f"{one.severity.capitalize()}: {one.title}. {one.evidence} {one.advice}".rstrip()
            for one in report.findings
        ]
        if not blocks:
            blocks.append("Nothing looks wrong." if report.passed else "Too little data to judge.")
        blocks += [section.advice for section in report.sections if section.advice]
        if report.curation:
            blocks.insert(0, report.curation)
        if report.in_progress:
            blocks.append(
                "The run is in progress, or was stopped. Repeat this command for newer rows."
            )
        size = file.stat().st_size
        blocks.append(f"Wrote {shell_path(file)} ({size / 1e6:.1f} MB). Open it in a browser.")
        fields = ("name", "severity", "title", "evidence", "advice")
        figures = {
            "out": str(file),
            "bytes": size,
            "in_progress": report.in_progress,
            "findings": [{key: getattr(one, key) for key in fields} for one in report.findings],
            "passed": report.passed,
            "advice": next((own.advice for own in report.sections if own.advice), None),
            "sections": [section.name for section in report.sections],
            "groups_shown": len(report.sample.groups),
            "groups": sum(report.sample.totals.values()),
        }
        return CommandOutput(blocks, figures, out=file)
