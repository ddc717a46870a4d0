"""Puts a report, its scripts and the chart library into one file."""

import base64
import gzip
import hashlib
import os
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata, resources
from pathlib import Path

import jinja2
import orjson
from markupsafe import Markup

from rollmill.pipeline.datasets.report.contents import Report
from rollmill.pipeline.durable import publish
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.text import storable

_SIGNATURE = b'<meta name="generator" content="rollmill '


def check_destination(out: Path) -> None:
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


def write(report: Report, out: Path) -> None:
    page = storable(render(report))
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


def render(report: Report) -> str:
    from plotly.offline import get_plotlyjs

    charts = [asdict(chart) for section in report.sections for chart in section.charts]
    library = get_plotlyjs().encode() if charts else b""
    scripts = [_asset("browser.js"), _asset("charts.js")]
    data = {"charts": charts, "groups": report.sample.groups, "totals": report.sample.totals}
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(_asset("report.html")).render(
        report=report,
        version=metadata.version("rollmill"),
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        style=Markup(_asset("report.css")),
        scripts=[Markup(script) for script in scripts],
        # The browser runs these scripts and no other, whatever a model wrote.
        hashes=[_hash(code) for code in (library, *(script.encode() for script in scripts))],
        library=base64.b64encode(gzip.compress(library, 6, mtime=0)).decode(),
        # Without "<", no text can end the element or open a comment in it.
        data=Markup(orjson.dumps(data).decode().replace("<", "\\u003c")),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("page", name).read_text(encoding="utf-8")


def _hash(code: bytes) -> str:
    return base64.b64encode(hashlib.sha256(code).digest()).decode()
