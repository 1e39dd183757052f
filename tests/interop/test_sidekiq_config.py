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

    def read(text, environment=None, encoding="utf-8"):
        (tmp_path / "sidekiq.yml").write_text(text, encoding)
        return read_sidekiq_config(tmp_path / "sidekiq.yml", environment)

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
    with pytest.raises(duly.InvalidArguments, match=message):
        read(text)
