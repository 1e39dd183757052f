import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest
import redis
import yaml
from prometheus_client.parser import text_string_to_metric_families

import duly
from duly.autoscale.controller import journal
from duly.autoscale.controller.recommender import Recommender
from duly.observe.metrics import scrape
from tests.support.servers import find_program, free_port
from tests.support.waiting import wait_until

MONITORING = Path(__file__).parents[2] / "monitoring"
RULES = Path(__file__).parent / "rules.yml"


def samples(core):
    families = text_string_to_metric_families(scrape(core, Recommender(core)).decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def promtool(*arguments, text=None):
    command = [find_program("promtool"), *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_figures_are_the_stores(desk):
    desk.keeps_history, name, queue = True, 'a "job"\\', "within_5_seconds"
    job = desk.job(name=name)
    assert samples(desk.core)["duly_jobs_finished_total", name, "dead", queue] == 0
    job.enqueue(), desk.run(after=3), job.enqueue(), desk.run(after=20, error=duly.Abort())
    job.enqueue(), desk.clock.advance(7)
    decision = journal.Entry(desk.clock(), queue, "deadline", 1, 4, "", 0, 30, 10, 0, 9, [])
    desk.store.apply(journal.puts(decision))
    expected = {
        ("duly_store_up",): 1,
        ("duly_queue_latency_seconds", queue): 7,
        ("duly_queue_target_seconds", queue): 5,
        ("duly_queue_jobs", queue, "ready"): 1,
        ("duly_queue_stuck", queue): 0,
        ("duly_pool_desired_workers", queue): 4,
        ("duly_pool_workers", queue): 0,
        ("duly_jobs_on_time_total", name, queue): 1,
        ("duly_jobs_finished_total", name, "dead", queue): 1,
        ("duly_job_wait_seconds_bucket", "2.0", name, queue): 0,
        ("duly_job_wait_seconds_bucket", "5.0", name, queue): 1,
        ("duly_job_wait_seconds_sum", name, queue): 23,
    }
    found = samples(desk.core)
    assert {key: found[key] for key in expected} == expected
    promtool("check", "metrics", text=scrape(desk.core, Recommender(desk.core)))


def test_redis_tells_its_memory_and_a_store_that_is_down_says_so(project_on, own_redis):
    server = own_redis("--maxmemory", "64mb")
    core = project_on(server.url).app._core
    found = samples(core)
    assert 0 < found["duly_store_memory_bytes",] < found["duly_store_memory_limit_bytes",] == 2**26
    assert (found["duly_store_evictions_total",], found["duly_store_clients",] > 0) == (0, True)
    server.stop()
    assert samples(core) == {("duly_store_up",): 0}


def test_the_rules_fire_when_they_should():
    promtool("check", "rules", MONITORING / "alerts.yml")
    promtool("test", "rules", RULES)


@pytest.mark.parametrize("file", ["alerts.yml", "grafana.json"])
def test_what_ships_asks_only_for_metrics_that_exist(local, file):
    known = re.findall(
        r"# TYPE (\w+)", scrape(local.app._core, Recommender(local.app._core)).decode()
    )
    asked = set(re.findall(r"duly_\w+", (MONITORING / file).read_text()))
    assert {name.removesuffix("_bucket") for name in asked} - set(known) == set()


def panel_queries():
    panels = json.loads((MONITORING / "grafana.json").read_text())["panels"]
    queries = (target["expr"] for panel in panels for target in panel["targets"])
    return [it.replace("$__rate_interval", "5m").replace("$queue", ".*") for it in queries]


def rule_queries():
    [group] = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    return [rule["expr"] for rule in group["rules"]]


def test_no_panel_or_rule_changes_with_the_number_of_dashboards(tmp_path):
    """`one` and `three` are two sets of targets, and each query must give the same for both."""
    cases = yaml.load(RULES.read_text(), yaml.BaseLoader)["tests"]  # Or 0x20 would be 32.
    [busy] = [it for it in cases if it["name"] == "everything at once"]
    targets = [("one", "a"), ("three", "a"), ("three", "b"), ("three", "c")]
    series = []
    for it in [*busy["input_series"], {"series": "duly_store_up", "values": "0x20"}]:
        name, _, labels = it["series"].rstrip("}").partition("{")
        for group, pod in targets:
            own = f'{name.replace("duly", group)}{{instance="{pod}:8765", pod="{pod}", {labels}}}'
            series.append({"series": own, "values": it["values"]})
    checks = []
    for query in [*panel_queries(), *rule_queries()]:
        one, three = (f"({query.replace('duly_', f'{group}_')})" for group in ("one", "three"))
        same = " and ".join(f"abs({of}{one} - {of}{three}) < 1e-9" for of in ("count", "sum"))
        expected = [{"labels": "{}", "value": 1}]
        checks.append({"expr": f"count({same})", "eval_time": "20m", "exp_samples": expected})
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (path := tmp_path / "test.yml").write_text(yaml.dump({"tests": [test]}))
    promtool("test", "rules", path)


@pytest.mark.slow
def test_messages_that_are_set_aside_alert_once_with_two_dashboards(local, own_redis, tmp_path):
    server = own_redis()
    local.deploy(f'app.consume(duly.Sidekiq("{server.url}"), queues=["mail"], jobs={{"A": quick}})')
    targets = [httpx2.URL(local.web(DULY_METRICS_TOKEN="read-only")) for _ in range(2)]
    scraping = {
        "job_name": "duly",
        "authorization": {"credentials": "read-only"},
        "static_configs": [{"targets": [f"127.0.0.1:{url.port}" for url in targets]}],
    }
    settings = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(MONITORING / "alerts.yml")],
        "scrape_configs": [scraping],
    }
    (path := tmp_path / "prometheus.yml").write_text(yaml.dump(settings))
    address = f"127.0.0.1:{free_port()}"
    flags = f"--config.file={path}", f"--web.listen-address={address}"

    def query(text):
        with suppress(httpx2.HTTPError):  # It is still starting.
            url = f"http://{address}/api/v1/query"
            reply = httpx2.get(url, params={"query": text}, trust_env=False).raise_for_status()
            return reply.json()["data"]["result"]

    with subprocess.Popen([find_program("prometheus"), *flags], cwd=tmp_path) as prometheus:
        try:
            wait_until(lambda: query("sum(duly_store_up) == 2"), "both to be scraped")
            local.worker()
            with redis.Redis.from_url(server.url) as client:
                unmapped = {"class": "B", "args": [], "jid": "0" * 24, "queue": "mail"}
                client.lpush("queue:mail", "not JSON", json.dumps(unmapped))
            firing = 'ALERTS{alertname="DulyDeadLetters", alertstate="firing"}'
            [alert] = wait_until(lambda: query(firing), "the alert")
            [parked] = wait_until(lambda: query('ALERTS{alertname="DulyJobsStuck"}'), "the other")
        finally:
            prometheus.kill()
    assert alert["metric"]["queue"] == parked["metric"]["queue"] == "within_5_seconds"
