"""Where the parts of a chart or a workflow's graph go, for the templates to draw."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from duly.admin.overview import Point
from duly.admin.workflows.folding import Node

_ROUND_DURATIONS = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 43200)


def plot(points: Sequence[Point], field: str, mark: float | None = None) -> dict[str, Any]:
    """A step chart in a box one unit wide for each point and 100 high. `mark` is a dashed line."""
    values = [getattr(point, field) for point in points]
    highest = max([*values, 1.2 * (mark or 0), 1])
    rounder = _ROUND_DURATIONS if field == "latency" else ()
    unit = 10 ** math.floor(math.log10(highest))
    top = next((n for n in rounder if n >= highest), math.ceil(highest / unit) * unit)
    heights = [round(100 - 100 * value / top, 1) for value in values]
    line = f"M0 {heights[0]}" + "".join(f"V{y}H{x}" for x, y in enumerate(heights, 1))
    return {
        "top": top,
        "line": line,
        "area": f"{line}V100H0Z",
        "mark": mark and 100 - 100 * mark / top,
    }


def graph(nodes: Sequence[Node]) -> list[list[tuple[Node, list[Node]]]]:
    """A row for each stage. A node comes with its parents, unless those are the whole row above."""
    rows, above = [], list[int]()
    for _, some in groupby(nodes, lambda node: node.stage):
        row = [*some]
        rows.append([(it, [nodes[n] for n in it.after if it.after != above]) for it in row])
        above = [node.number for node in row]
    return rows
