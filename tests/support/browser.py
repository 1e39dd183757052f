"""Moving about the dashboard in a browser."""

from playwright.sync_api import expect

expect.set_options(timeout=30_000)


def go(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def press(page, name, notice):
    page.get_by_role("button", name=name).first.click()
    expect(page.get_by_role("status")).to_contain_text(notice)


_STICKING_OUT = """() => [...document.querySelectorAll("html, body, body *:not(.skip, svg *)")]
    .filter((it) => it.checkVisibility())
    .filter((it) => it.getBoundingClientRect().right > innerWidth + 0.5 || (
        it.scrollWidth > it.clientWidth + 1 && !it.matches("input, select")
        && (it.matches("html") || /auto|scroll/.test(getComputedStyle(it).overflowX))))
    .map((it) => it.cloneNode().outerHTML)"""


def assert_fits(page, width=320):
    """Nothing lies beyond the screen's edge, and nothing scrolls sideways."""
    page.set_viewport_size({"width": width, "height": 700})
    page.wait_for_load_state("load")  # A click returns before the next page has its style sheet.
    assert page.evaluate(_STICKING_OUT) == [], page.url
