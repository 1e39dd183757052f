"""Editing a pool's bounds while somebody else does."""

import re

import pytest

from duly.model.changes import Put
from duly.model.keys import POOL_OVERRIDE
from tests.support.commands import Commands

QUEUE = "within_5_seconds"
PAGE = f"/queues/{QUEUE}"


def form_of(visitor):
    form = re.search(r'<form[^>]*/bounds">(.*?)</form>', visitor.get(PAGE).text, re.DOTALL)[1]
    return dict(re.findall(r'name="(\w+)"[^>]*? value="(.*?)"', form))


def stored(visitor):
    bounds = visitor.data(PAGE)["bounds"]
    return bounds["min"], bounds["max"]


def test_a_form_saves_only_the_field_that_was_changed(desk, visitor):
    desk.job(), visitor.act(f"{PAGE}/bounds", max=4)
    form = form_of(visitor)
    visitor.act(f"{PAGE}/bounds", max=9)
    page = visitor.post(f"{PAGE}/bounds", data=form | {"min": "2"}, follow_redirects=True).text
    assert stored(visitor) == (2, 9)
    assert f"Saved the pool {QUEUE}: its minimum is now 2, and was the code" in page
    assert "Nothing was changed" in visitor.act(f"{PAGE}/bounds", min=2)["message"]


@pytest.mark.parametrize("by", ["api", "command"])
def test_a_change_made_between_the_read_and_the_write_survives(desk, visitor, monkeypatch, by):
    desk.job(), visitor.data("/csrf")
    apply_each, theirs = desk.store.apply_each, [Put(POOL_OVERRIDE + QUEUE, '{"max":9}')]

    def apply_theirs_first(groups):
        while theirs:
            apply_each([[theirs.pop()]])
        return apply_each(groups)

    monkeypatch.setattr(desk.store, "apply_each", apply_theirs_first)
    if by == "api":
        visitor.act(f"{PAGE}/bounds", min=2)
    else:
        Commands(desk.app).cli("policy", "set", "--queue", QUEUE, "--min", "2")
    assert stored(visitor) == (2, 9)


@pytest.mark.parametrize("make_store", ["memory"], indirect=True)
def test_a_reset_leaves_the_policy_and_an_error_names_its_field(desk, visitor):
    desk.job(), desk.app.queue("mail"), desk.app.pool("main", [QUEUE, "mail"])
    commands = Commands(desk.app)
    commands.cli("policy", "set", "--pool", "main", "--min", "3", "--max", "5", "--cooldown", "7s")
    assert re.search(r"pool <b>main</b> is shared with <a [^>]*>mail</a>", visitor.get(PAGE).text)
    for sent in ({"min": 6}, {"max": 2}, {"max": "x"}):
        assert [visitor.act(f"{PAGE}/bounds", 400, **sent)["field"]] == list(sent)
    assert f"main ({QUEUE}, mail)" in visitor.act(f"{PAGE}/reset-bounds")["message"]
    assert commands.json("policy", "show")["pools"][0]["overridden"] == {"cooldown": 7}
    assert "already" in visitor.act(f"{PAGE}/reset-bounds")["message"]
