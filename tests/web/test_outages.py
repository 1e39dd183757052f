"""What a change says when the store is down, or has been."""

import re

import pytest

import duly
from duly.model.changes import Drop
from duly.model.keys import CSRF_TOKEN

pytestmark = pytest.mark.parametrize("make_store", ["memory"], indirect=True)
PAUSE = "/queues/within_5_seconds/pause"


def down(*_, **__):
    raise duly.Unavailable("It can't be reached.")


def hidden_fields(page):
    return dict(re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', page))


@pytest.mark.parametrize(
    ("failing", "said"),
    [("records", "nothing was changed"), ("apply_each", "unknown whether the change was made")],
)
def test_it_says_whether_the_change_was_made_and_offers_to_try_again(
    desk, visit, monkeypatch, failing, said
):
    desk.job()
    visitor = visit(duly.dashboard(desk.app, auth=lambda _: True))
    with_stored_token = visit(duly.dashboard(desk.app))
    form = hidden_fields(visitor.get("/").text)
    with monkeypatch.context() as patch:
        patch.setattr(desk.store, failing, down)
        answers = [visitor.post(prefix + PAUSE, data=form) for prefix in ("/api", "")]
        answers.append(with_stored_token.post(PAUSE, data=form))
    for answer in answers:
        assert (answer.status_code, said in answer.text) == (503, True)
    page = answers[1].text
    assert "data-live" not in page  # A refresh would GET the change's address, and be refused.
    visitor.post(PAUSE, data=hidden_fields(page))
    assert visitor.data("/queues")["queues"][0]["paused"]


def test_a_page_made_while_the_store_took_no_writes_works_afterwards(desk, visit, monkeypatch):
    desk.job()
    visitor = visit(duly.dashboard(desk.app, auth=lambda _: True), signed_in=False)
    with monkeypatch.context() as patch:
        patch.setattr(desk.store, "apply_each", down)
        form = hidden_fields(visitor.get("/").text)
    assert visitor.post(PAUSE, data=form).status_code == 303


def test_an_open_page_still_works_after_the_store_comes_back_empty(desk, visitor):
    desk.job()
    form = hidden_fields(visitor.get("/").text)
    desk.store.apply([Drop(CSRF_TOKEN)])
    assert visitor.post(PAUSE, data=form).status_code == 303
