"""`rollmill report`: collects findings, sections and sampled groups, and writes one HTML file."""

import base64
import functools
import gzip
import hashlib
import os
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib import metadata, resources
from pathlib import Path, PurePath
from typing import Any

import duckdb
import jinja2
import orjson
from markupsafe import Markup

from rollmill.pipeline.datasets.publish.description import scrubber_for
from rollmill.pipeline.datasets.publish.scrubber import Scrubber
from rollmill.pipeline.datasets.report.browser import GroupSample, sample_groups
from rollmill.pipeline.datasets.report.checks.finding import Finding
from rollmill.pipeline.datasets.report.checks.registry import run_checks
from rollmill.pipeline.datasets.report.database import ReportDatabase
from rollmill.pipeline.datasets.report.elements import PageSection, counted, dollars, percent, whole
from rollmill.pipeline.datasets.report.sections.cost import total_dollars, total_tokens
from rollmill.pipeline.datasets.report.sections.registry import build_sections
from rollmill.pipeline.datasets.report.sections.sampling import curation
from rollmill.pipeline.durable import publish
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.paths import expanded
from rollmill.pipeline.recipe.files import lookup
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import segment_numbers
from rollmill.pipeline.store.lineage import lineage
from rollmill.pipeline.store.policies import BestPolicy
from rollmill.pipeline.store.sampled import connect_sampled, incomplete_figures
from rollmill.pipeline.store.sources import RunSource, open_source
from rollmill.pipeline.text import storable

_MAX_GROUPS = 2000

_SIGNATURE = b'<meta name="generator" content="rollmill '


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class ReportData:
    title: str
    facts: dict[str, str]
    curation: str | None
    in_progress: bool
    model_labelled: bool
    tiles: list[Tile]
    findings: list[Finding]
    passed: list[str]
    sections: list[PageSection]
    absent: list[str]
    sample: GroupSample


def write_report(
    run: str | Path, out: str | Path | None, *, groups: int, seed: int
) -> tuple[ReportData, Path]:
    """`out` is NAME-report.html by default. `seed` chooses the `groups` that the page shows."""
    if not isinstance(groups, int) or not 0 <= groups <= _MAX_GROUPS:
        raise InputError(
            f"--groups must be from 0 to {_MAX_GROUPS}, not {groups!r}. "
            "`rollmill query` reads every row."
        )
    source = open_source(str(run))
    file = expanded(out or f"{_name_of(source).replace('/', '-')}-report.html").absolute()
    _check_destination(file)
    if file.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} must end in .html, for a browser to open it.")
    report = _collect(source, groups=groups, seed=seed)
    _write(report, file)
    return report, file


def _collect(source: RunSource, *, groups: int, seed: int) -> ReportData:
    descriptions = lineage(source)
    scrubber = scrubber_for(descriptions, Path(source.path))
    keep = lookup(descriptions[-1], "recipe.filter.keep")
    in_progress = isinstance(source, RunFolder) and bool(segment_numbers(source.journal))
    try:
        with connect_sampled(source) as connection:
            database = ReportDatabase(connection, scrubber, is_by_row=keep == "passed")
            findings, passed = run_checks(database)
            if warning := incomplete_figures(connection):
                title = "The removed rows are not counted"
                findings.insert(0, Finding("incomplete", "problem", title, warning))
            sections, absent = build_sections(database)
            return ReportData(
                title=scrubber.name(_name_of(source)),
                facts=_facts(descriptions[-1], scrubber),
                curation=curation(database),
                in_progress=in_progress,
                model_labelled=any(r["role"] == "judge" for r in database.named("judge_requests")),
                tiles=_tiles(database, BestPolicy.named_in(descriptions[-1])),
                findings=findings,
                passed=passed,
                sections=sections,
                absent=absent,
                sample=sample_groups(database, groups, seed),
            )
    except (duckdb.IOException, duckdb.InvalidInputException, duckdb.BinderException) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"Cannot read {source.path} as a run: {cause}") from error


def _name_of(source: RunSource) -> str:
    path = str(source.path)
    if path.startswith("hf://datasets/"):
        return path.removeprefix("hf://datasets/").rpartition("@")[0]
    return PurePath(os.path.normpath(path)).name


def _facts(description: dict[str, Any], scrubber: Scrubber) -> dict[str, str]:
    recipe = description["recipe"]
    sections = ("policy", "judge", "teacher", "env")
    policy, judge, teacher, env = (recipe.get(name) or {} for name in sections)
    facts = {
        "Model": policy.get("model"),
        "Environment": env.get("name"),
        "Judge": judge.get("model"),
        "Teacher": teacher.get("model"),
        "Teacher's adapter": teacher.get("policy") != teacher.get("model") and teacher["policy"],
        "Command": description.get("command"),
        "Started": str(description.get("created_at") or "")[:10],
    }
    return {label: scrubber.name(str(value)) for label, value in facts.items() if value}


def _tiles(database: ReportDatabase, best: BestPolicy | None) -> list[Tile]:
    tiles = []
    scored = "Held-out score" if database.total("judged", held_out=True) else "Held-out accuracy"
    for label, query, key in (
        (scored, "learning_curve", "accuracy"),
        ("Win rate", "win_rate", "win_rate"),
    ):
        if rows := sorted(database.newest_set(query), key=lambda row: row["version"]):
            note = f"from {percent(rows[0][key])}" if len(rows) > 1 else ""
            tiles.append(
                Tile(label, percent(rows[-1][key]), note or counted(rows[0]["tasks"], "task"))
            )
    if best:
        note = f"{percent(best.score)} on {counted(best.tasks, 'held-out task')}. {best.caveat}"
        tiles.append(Tile("Best policy", str(best.version), note.rstrip()))
    if groups := sum(database.outcomes().values()):
        rounds = len({row["round"] for row in database.rows("outcomes")})
        kept = database.outcomes().get("kept", 0)
        answers = whole(database.total("answers", held_out=False))
        tiles.append(Tile("Answers", answers, f"sampled in {counted(rounds, 'round')}"))
        label = "Kept" if database.is_by_row else "Groups kept"
        tiles.append(Tile(label, percent(kept / groups), f"{kept:,} of {groups:,} sampled"))
    for row in database.rows("pass_rates"):
        if row["per"] == "all" and row["groups"]:
            tiles.append(Tile("Pass rate", percent(row["pass_rate"]), "while sampling"))
    if tokens := total_tokens(database):
        tiles.append(Tile("Tokens", whole(tokens), "prompts and replies"))
    if (spent := total_dollars(database)) is not None:
        tiles.append(Tile("Cost", dollars(spent), "of priced requests"))
    return tiles


def _check_destination(out: Path) -> None:
    """An earlier report may be replaced, and nothing else."""
    try:
        if not out.exists():
            return
        if not out.is_file():
            raise InputError(f"--out {out} is not a file. Name one, such as report.html.")
        with out.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise InputError(f"Cannot write to --out {out}: {error.strerror}.") from error
    if start and _SIGNATURE not in start:
        raise InputError(f"--out {out} exists and is not a report. Choose another name.")


def _write(report: ReportData, out: Path) -> None:
    page = storable(_render(report))  # a folder's name need not be UTF-8
    draft = out.with_name(f".report-{os.getpid()}-{id(report)}.draft")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(page, encoding="utf-8")
            publish(draft, out)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to --out {out}: {error.strerror}.") from error


def _render(report: ReportData) -> str:
    charts = [asdict(chart) for section in report.sections for chart in section.charts]
    library, library_hash = _packed_plotly() if charts else ("", _hash(b""))
    scripts = [_asset("browser.js"), _asset("charts.js")]
    data = {"charts": charts, "groups": report.sample.groups, "totals": report.sample.totals}
    return _template().render(
        report=report,
        version=metadata.version("rollmill"),
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        style=Markup(_asset("report.css")),
        scripts=[Markup(script) for script in scripts],
        # The browser runs these scripts and no other, whatever a model wrote.
        hashes=[library_hash, *(_hash(script.encode()) for script in scripts)],
        library=library,
        # Without "<", no text can end the element or open a comment in it.
        data=Markup(orjson.dumps(data).decode().replace("<", "\\u003c")),
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(_asset("report.html"))


@functools.cache
def _packed_plotly() -> tuple[str, str]:
    """And the hash of its code."""
    from plotly.offline import get_plotlyjs

    code = get_plotlyjs().encode()
    return base64.b64encode(gzip.compress(code, 6, mtime=0)).decode(), _hash(code)


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("page", name).read_text(encoding="utf-8")


def _hash(code: bytes) -> str:
    return base64.b64encode(hashlib.sha256(code).digest()).decode()
