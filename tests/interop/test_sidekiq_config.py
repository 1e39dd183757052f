import pytest

import duly
from duly.interop.sidekiq.config import SidekiqConfig, read_sidekiq_config

FILE = """\
---
# Once was <%= ENV["THREADS"] %>
:verbose: false
:concurrency: 3
:timeout: 20
:queues: &queues
  - [fast,7]
  - ["schedules", 3]
  - default
staging:
production:
  concurrency: "25"
  queues: [critical]
test:
  :queues: *queues
"""
QUEUES = [("fast", 7), ("schedules", 3), ("default", None)]


@pytest.fixture
def read(tmp_path, monkeypatch):
    for variable in ("APP_ENV", "RAILS_ENV", "RACK_ENV"):
        monkeypatch.delenv(variable, raising=False)

    def read(text, environment=None, encoding="utf-8", **options):
        (tmp_path / "sidekiq.yml").write_text(text, encoding)
        return read_sidekiq_config(tmp_path / "sidekiq.yml", environment, **options)

    return read


@pytest.mark.parametrize("environment", [None, "staging", "test"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_real_file_is_read_as_sidekiq_reads_it(read, environment, encoding):
    assert read(FILE.replace("\n", "\r\n"), environment, encoding) == SidekiqConfig(QUEUES, 3, 20)


def test_the_environments_section_replaces_the_top(read, monkeypatch):
    monkeypatch.setenv("RAILS_ENV", "production")
    assert read(FILE) == SidekiqConfig([("critical", None)], 25, 20)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (":verbose: true\n:concurrency: <%= ENV['N'] || 5 %>", "ERB .* on line 2"),
        (":concurrency: many", "whole number"),
        (":queues: fast", "one to a line"),
        (":queues:\n  - [fast, 0]", "not a weight"),
        (":queues:\n  - {fast: 1}", "name, weight"),
        (":capsules:\n  :unsafe: {}", "one worker for each"),
        (":queues: [", "not valid YAML"),
        ("a: !!python/object:os.system {}", "not valid YAML"),
        ("- fast", "must hold settings"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(read, text, message):
    with pytest.raises(duly.InvalidArguments, match=message) as caught:
        read(text)
    assert ("not valid YAML" in str(caught.value)) == (message == "not valid YAML")


ERB = """\
<% require "socket"
   threads = if ENV["BIG"] then 20 else 5 end %>
<%# The limit: see "ops" %>
:tag: <%= `git rev-parse HEAD`[0, 7] %>
:concurrency: 3
:timeout: 20
:queues: [fast]
:limits:
  <% %w[a b].each do |name| -%>
  <%= name %>: 1
  <% end -%>
:schedule:
  <%= schedule.to_yaml %>
production:
  :concurrency: <%= ENV.fetch("THREADS") { 5 } %>
  :verbose: "<%= ENV["LOUD"] ? 'a: b' : '#' %>"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_erb_in_what_is_not_used_is_no_obstacle(read, encoding):
    assert read(ERB.replace("\n", "\r\n"), None, encoding) == SidekiqConfig([("fast", None)], 3, 20)


@pytest.mark.parametrize(
    ("text", "key", "line"),
    [
        (ERB, "concurrency", 15),
        (":concurrency: 1<%= n %>", "concurrency", 1),
        (":concurrency: <%= ENV['N']", "concurrency", 1),
        (":concurrency: <% if big %>5<% else %>3<% end %>", "concurrency", 1),
        ("n: &n <%= n %>\n:timeout: *n", "timeout", 1),
        ("all: &all\n  :timeout: <%= n %>\nproduction:\n  <<: *all", "timeout", 2),
        (":timeout: 1\n<% if a %>\n:timeout: 2\n<% else %>\n:timeout: 3\n<% end %>", "timeout", 2),
        ("<% if a %>\nproduction:\n  timeout: 2\n<% else %>\nproduction:\n<% end %>", "timeout", 1),
        ("<%= Rails.env %>:\n  :timeout: 2", "timeout", 1),
        (":queues:\n  - a\n  - [<%= host %>_mail, 2]", "queues", 3),
        (":queues:\n  - a\n<% if mail? %>\n  - mail\n<% end %>", "queues", 3),
        (":queues:\n<% names.each { |it| %>\n- <%= it %>\n<% } %>\n:verbose: true", "queues", 2),
        (":queues:\n  - a\n  <%= more %>", "queues", 3),
        (":queues: <% if a %>[a]<% else %>[b]<% end %>\n:timeout: 2", "queues", 1),
        (":queues:\n  - <% if a %>'a'<% elsif b %>'b: c'<% else %>[c, 2]<% end %>", "queues", 2),
        (":queues:\n<% if a %>\n  [a]\n<% else %>\n  [b,\n  c]\n<% end %>", "queues", 2),
        (":queues: <% if a %>[a]<% else %><% if b %>[b]<% end %><% end %>", "queues", 1),
        ("<% if a %>:verbose: true<% else %>:timeout: 2<% end %>", "timeout", 1),
        (":verbose: true <% if a %>\n:timeout: 2\n<% end %>", "timeout", 1),
    ],
)
def test_a_key_with_erb_is_refused_unless_a_flag_stands_in(read, text, key, line):
    with pytest.raises(duly.InvalidArguments, match=f"ERB .* on line {line}, in {key},"):
        read(text, "production")
    assert not getattr(read(text, "production", given=[key]), key)


@pytest.mark.parametrize("text", ["<%= File.read(path) %>", "production:\n  <%= settings %>"])
def test_erb_that_may_write_any_key_needs_every_flag(read, text):
    with pytest.raises(duly.InvalidArguments, match="-q default -c 5 -t 25"):
        read(text, "production")
    assert read(text, "production", given=["queues", "concurrency", "timeout"]) == SidekiqConfig()


def test_a_worker_starts_with_the_flags_that_the_error_advises(local):
    (local.folder / "sidekiq.yml").write_text(
        ":concurrency: <%= n %>\n:timeout: <%= t %>\n:queues: [within_5_minutes]"
    )
    assert "like -c 5 -t 25." in " ".join(local.refusal("worker", "-C", "sidekiq.yml").split())
    started = local.worker("-C", "sidekiq.yml", "-c", 5, "-t", 0).wait_for("worker started")
    assert (started["concurrency"], started["queues"]) == (5, ["within_5_minutes"])
