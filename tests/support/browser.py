"""Moving about the dashboard in a browser."""

from playwright.sync_api import expect

expect.set_options(timeout=30_000)


def go(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def press(page, name, notice):
    page.get_by_role("button", name=name).first.click()
    expect(page.get_by_role("status")).to_contain_text(notice)
