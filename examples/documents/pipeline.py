"""Translates a document page by page, waits for approval, and publishes it."""

import time
from pathlib import Path

import duly

app = duly.App()


@app.job(within="5s", keep="1h")
def process(customer: str, document: str) -> str:
    run = duly.current()
    pages = run.step("split", split, document)
    texts = run.gather("pages", [translate.prepare(customer, page) for page in pages])
    run.step("ask", audit, f"ask {customer} to approve {document}")
    try:
        is_approved = run.receive("approval", bool, timeout="3d")
    except duly.Timeout:
        return "unanswered"
    if not is_approved:
        return "rejected"
    run.step("publish", publish, document, texts)
    return "published"


def split(document: str) -> list[Path]:
    pages = []
    for number, text in enumerate(Path(document).read_text().split("\n\n"), 1):
        pages.append(page := Path(f"{document}.{number}"))
        page.write_text(text)
    audit(f"split {document}")
    return pages


@app.job(within="5s", limits=[duly.Rate(3, per="4s", key="customer")])
def translate(customer: str, page: Path) -> str:
    print(f"translating {page}", flush=True)
    time.sleep(2)  # A real one would call a translation service.
    audit(f"translate {page}")
    return page.read_text().upper()


def publish(document: str, texts: list[str]) -> None:
    Path(f"{document}.published").write_text("\n\n".join(texts))
    audit(f"publish {document}")


def audit(action: str) -> None:
    """Keeps a record outside Duly, in which any work that was repeated would show."""
    with Path("audit.log").open("a") as log:
        log.write(action + "\n")
