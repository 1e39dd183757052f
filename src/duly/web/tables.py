"""Labels a table's cells, so that a narrow screen can show each row as a card with no header."""

import re
from collections.abc import Sequence

from markupsafe import Markup, escape

# Text in the rows has been escaped, so whatever looks like a tag is one.
_TAG = re.compile(r"<(tr|td|th)\b([^>]*)>")
_SPAN = re.compile(r'colspan="?(\d+)')


def label_cells(rows: Markup, labels: Sequence[str]) -> Markup:
    column = 0

    def labelled(tag: re.Match[str]) -> str:
        nonlocal column
        name, attributes = tag.groups()
        if name == "tr":
            column = 0
            return tag[0]
        first, span = column, _SPAN.search(attributes)
        column += int(span[1]) if span else 1
        if column - first > 1 or first >= len(labels) or "data-label=" in attributes:
            return tag[0]
        return f'<{name}{attributes} data-label="{escape(labels[first])}">'

    return Markup(_TAG.sub(labelled, escape(rows)))
