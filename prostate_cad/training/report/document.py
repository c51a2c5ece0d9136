"""Rendering of report sections to HTML, and of their tables to JSON."""

import base64
import math
from collections.abc import Sequence
from dataclasses import asdict
from numbers import Integral
from pathlib import Path

import jinja2
import numpy as np
import pydantic_core

from prostate_cad import NOTICE, __version__
from prostate_cad.training.metrics import Estimate
from prostate_cad.training.report.blocks import Cell, Plot, Section, Table


def write_report(path: Path, title: str, sections: Sequence[Section], *, summary: str = "") -> None:
    """Write the HTML report to `path`, and its tables to the same path with the suffix `.json`."""
    template = _create_jinja_environment().get_template("report.html.jinja")
    html = template.render(title=title, summary=summary, sections=sections, notice=NOTICE, version=__version__)
    tables = [
        _serialize_table(section, block) for section in sections for block in section.blocks if isinstance(block, Table)
    ]
    content = {"title": title, "notice": NOTICE, "version": __version__, "tables": tables}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(html, "utf-8")
    path.with_suffix(".json").write_bytes(pydantic_core.to_json(content, indent=2, inf_nan_mode="null"))


def _create_jinja_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("prostate_cad.training.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_number"] = _format_number
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.tests["table"] = lambda block: isinstance(block, Table)
    environment.tests["plot"] = lambda block: isinstance(block, Plot)
    environment.tests["estimate"] = lambda cell: isinstance(cell, Estimate)
    return environment


def _format_number(number: float | None, decimals: int) -> str:
    if number is None or not math.isfinite(number):
        return "\N{EN DASH}"
    return f"{number:,}" if isinstance(number, Integral) else f"{float(number):z,.{decimals}f}"


def _serialize_table(section: Section, table: Table) -> dict[str, object]:
    def serialize_cell(cell: Cell) -> object:
        if isinstance(cell, Estimate):
            return {name: float(number) for name, number in asdict(cell).items()}
        return cell.item() if isinstance(cell, np.generic) else cell

    rows = [dict(zip(table.columns, map(serialize_cell, row), strict=True)) for row in table.rows]
    return {"section": section.title, "title": table.title, "note": table.note, "rows": rows}
