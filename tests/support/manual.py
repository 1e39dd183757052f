"""Examples read from the manual, so that what it tells users to run is what is tested."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def statements_in(page):
    return "\n".join(re.findall(r"(?s)```sql\n(.*?)```", (DOCS / page).read_text()))
