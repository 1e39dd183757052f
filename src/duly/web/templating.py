"""The templates, and the filters that format values in them. All output is escaped."""

import re
from collections.abc import Iterator
from typing import Any

import jinja2
import msgspec
from jinja2.runtime import Context
from markupsafe import Markup, escape

from duly.model.units import percent, plural, spell
from duly.web import charts, tables, times


def _json(value: object, indent: int = 0) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()


def _arguments(value: object) -> str:
    if not isinstance(value, dict):
        return _json(value)
    return ", ".join(f"{name}={_json(member)}" for name, member in value.items())


def _with_code(message: str) -> Markup:
    """Messages are also printed in terminals, so they put a command between backticks."""
    return Markup(re.sub(r"`(duly [^`]+)`", r"<code>\1</code>", str(escape(message))))


@jinja2.pass_context
def _when(context: Context, at: float, style: str = "full", zone: str | None = None) -> str:
    return times.write(at, style, times.zone_named(zone) if zone else context["page_zone"])


def _iso(at: float) -> str:
    """For machines to read."""
    return times.write(at, "iso", times.zone_named("UTC"))


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("duly.web"),
    autoescape=True,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters |= {
    "arguments": _arguments,
    "count": "{:,}".format,
    "iso": _iso,
    "json": _json,
    "label_cells": tables.label_cells,
    "localize_reason": times.localize_reason,
    "percent": percent,
    "plural": plural,
    "spell": spell,
    "when": _when,
    "with_code": _with_code,
}
_environment.globals |= {"plot": charts.plot, "graph": charts.graph}


def render(name: str, values: dict[str, Any]) -> str:
    return _environment.get_template(f"{name}.html").render(values)


def generate(name: str, values: dict[str, Any]) -> Iterator[str]:
    return _environment.get_template(f"{name}.html").generate(values)
