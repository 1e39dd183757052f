"""The Dead letters page in a browser."""

import pytest
from playwright.sync_api import expect

from duly.model.changes import Remove
from tests.support.browser import assert_fits, go, press
from tests.support.dead_letters import die, failure, http_failures
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_every_group_has_its_true_count_and_one_message_is_retried(local, browse):
    for count, error in (1500, "KeyError: 'email'"), (2000, "OSError: disk full"):
        oldest, *_ = die(local.store, [failure(error)] * count)
    die(local.store, http_failures(1500))
    page = browse(local)
    go(page, "Dead letters")
    sizes, counts = page.locator("h2 .size"), page.locator(".message .size")
    expect(sizes).to_have_text(["2,000", "1,500", "1,350", "150"])
    expect(counts).to_have_text(["2,000", "1,500", "900", "450", "150"])
    assert_fits(page)

    page.get_by_text("The latest jobs").first.click()
    die(local.store, http_failures(10)), local.store.apply([Remove(oldest, 2)])
    expect(sizes).to_have_text(["1,999", "1,500", "1,359", "151"])
    expect(page.locator(".letter:visible")).to_have_count(5)

    page.get_by_role("link", name="Retry HTTPStatusError: Server error '503").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Retry 906 dead letters?")
    assert_fits(page)
    die(local.store, http_failures(1))
    press(page, "Retry", "Retried 906 jobs.")
    expect(counts).to_have_text(["1,999", "1,500", "453", "1", "151"])
    assert local.queue().ready == 906


def test_real_failures_singly_by_group_and_all_together_with_no_script(local, browse):
    local.app.enqueue_many(map(local.shop.fail.prepare, "12345"))
    worker = local.worker()
    wait_until(lambda: local.queue().dead == 5, "them to die")
    worker.stop()
    die(local.store, ["OSError: disk full"] * 2)
    page = browse(local, java_script_enabled=False)
    go(page, "Dead letters")
    expect(page.locator(".place")).to_contain_text('in fail raise ValueError(f"no good: {key}")')

    go(page, "ValueError: no good: …")
    press(page, "Retry", "Retried 1 job")
    page.locator(".letter").get_by_role("link", name="Delete").first.click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Delete 1 dead letter?")
    assert local.queue().dead == 6
    press(page, "Delete", "Deleted 1 job")
    go(page, "Retry group"), press(page, "Retry", "Retried 3 jobs")
    go(page, "Delete all"), press(page, "Delete", "Deleted 2 jobs")
    expect(page.get_by_role("heading", name="No dead letters")).to_be_visible()
