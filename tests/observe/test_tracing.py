"""Spans, log context and secrets, from a request to its job's run."""

import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import duly
from duly.model.jobs import meta_of
from duly.model.secrets import is_secret, scrub, secrets_in
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_until

TRACED = """
    from opentelemetry import trace
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    class Noting(SpanProcessor):
        def on_end(self, span):
            links = [link.context.span_id for link in span.links]
            note("span", span.name, id=span.context.span_id, links=links, kind=span.kind.name,
                 parent=span.parent and span.parent.span_id,
                 error=span.attributes.get("error.type"))

    provider = TracerProvider()
    provider.add_span_processor(Noting())
    tracer = provider.get_tracer("shop")
    app.use(duly.Tracing(provider))

    @app.job(within="5m", retry=once)
    async def traced() -> None:
        with tracer.start_as_current_span("query"):
            raise KeyError
"""


def test_a_runs_span_links_to_the_request_that_enqueued_it(local):
    shop = local.deploy(TRACED)
    with shop.tracer.start_as_current_span("request"):
        shop.traced.enqueue()
    local.worker()
    send, request, query, run = local.wait_for("span", count=4)
    assert (send["key"], send["kind"]) == ("send within_5_minutes", "PRODUCER")
    assert (run["key"], run["kind"]) == ("process within_5_minutes", "CONSUMER")
    assert (send["parent"], run["links"], query["parent"]) == (
        request["id"],
        [send["id"]],
        run["id"],
    )
    assert (run["parent"], run["error"]) == (None, "KeyError")


def test_retry_in_is_an_error_only_on_the_last_attempt(local):
    extra = """
    @app.job(within="5s", retry=duly.Retry(attempts=2))
    def later() -> None:
        raise duly.RetryIn(0.01)
    """
    local.deploy(TRACED + extra).later.enqueue()
    local.worker()
    assert [it["error"] for it in local.wait_for("span", count=3)] == [None, None, "RetryIn"]


BAGGAGE = """
    from opentelemetry import baggage

    app.use(duly.Tracing())

    @app.job(within="5s")
    {kind}def parent() -> None:
        note("ran", "parent", tenant=baggage.get_baggage("tenant"))
        child.enqueue("child")

    @app.job(within="5s")
    {kind}def child(key: str) -> None:
        note("ran", key, tenant=baggage.get_baggage("tenant"))
"""


@pytest.mark.parametrize("kind", ["", "async "])
def test_baggage_follows_a_job_and_its_own_jobs_and_no_other(local, kind):
    shop = local.deploy(BAGGAGE.format(kind=kind))
    token = context.attach(baggage.set_baggage("tenant", "acme & co"))
    shop.parent.enqueue()
    context.detach(token)
    shop.child.enqueue("stranger")
    local.worker("-c", 1)
    tenants = {it["key"]: it["tenant"] for it in local.wait_for("ran", count=3)}
    assert tenants == {"parent": "acme & co", "stranger": None, "child": "acme & co"}


def test_a_propagator_that_is_set_after_tracing_is_the_one_used(local, monkeypatch):
    class Custom:
        def inject(self, carrier, context=None, setter=None):
            carrier["x-trace"] = "custom"

    local.app.use(duly.Tracing(TracerProvider()))
    monkeypatch.setattr("opentelemetry.propagate._HTTP_TEXT_FORMAT", Custom())
    job = local.store.job(local.shop.quick.enqueue().id)
    assert meta_of(job).headers == {"x-trace": "custom"}


def test_a_secret_in_baggage_is_masked():
    headers = {"baggage": f"tenant=acme,api_key={PASSWORD},plan=gold"}
    assert PASSWORD not in scrub(headers["baggage"]) + scrub(PASSWORD, secrets_in(b"{}", headers))


def test_a_batchs_spans_are_siblings(local):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    local.app.use(duly.Tracing(provider))
    local.app.enqueue_many(local.shop.quick.prepare() for _ in range(3))
    assert [span.parent for span in spans.get_finished_spans()] == [None] * 3


def test_log_context_follows_a_job_and_its_own_jobs_and_no_other(local):
    shop = local.deploy("""
        import logging

        @app.job(within="5s")
        def parent() -> None:
            logging.getLogger("shop").info("working")
            quick.enqueue()
    """)
    with duly.log_context(request_id="r-1"), duly.log_context(user=7):
        shop.parent.enqueue()
    shop.bulk.enqueue()
    worker = local.worker("-c", 1)
    wait_until(lambda: len(worker.lines("job done")) == 3, "all three")
    assert (worker.wait_for("working")["request_id"], worker.wait_for("working")["user"]) == (
        "r-1",
        "7",
    )
    assert {line["job"]: line.get("request_id") for line in worker.lines("job done")} == {
        "shop.parent": "r-1",
        "shop.quick": "r-1",
        "shop.bulk": None,
    }
    with pytest.raises(duly.InvalidArguments, match="its own 'id'"), duly.log_context(id=1):
        pass


def test_a_secret_argument_reaches_no_log(local):
    shop = local.deploy("""
        import logging

        @app.on("dead")
        def report(event):
            raise RuntimeError from event.exception

        @app.job(within="5s", retry=once)
        def login(user: dict[str, str], dsn: str) -> None:
            logging.getLogger("shop").warning("trying %s at %s", user, dsn)
            raise ValueError(f"refused {user['password']} at {dsn}")
    """)
    shop.login.enqueue({"name": "ada", "password": PASSWORD}, "postgres://ada:hunter2@db/shop")
    worker = local.worker()
    assert (
        worker.wait_for("job dead")["error"]
        == "ValueError: refused *** at postgres://ada:***@db/shop"
    )
    worker.wait_for("hook failed")
    assert "trying {'name': 'ada', 'password': '***'}" in (log := worker.log.read_text())
    assert PASSWORD not in log
    assert "hunter2" not in log


def test_which_names_are_secrets():
    secret = [
        "password",
        "db_passwd",
        "apiKey",
        "X-Api-Key",
        "accessToken",
        "token",
        "client_secret",
        "auth",
        "cvv",
        "cookies",
        "tokens",
    ]
    plain = ["passenger", "max_tokens", "author", "key", "idempotency_key", "shipping", "spinner"]
    assert [name for name in secret + plain if is_secret(name)] == secret


@pytest.mark.parametrize("spelling", ["p@ss/é 1", "p%40ss%2F%C3%A9+1", r"p@ss/\u00e9 1", "raw-key"])
def test_a_secret_is_blanked_however_an_error_spells_it(spelling):
    payload = '{"password": "p@ss/é 1", "signing_key": "cmF3LWtleQ=="}'.encode()
    assert scrub(f"?p={spelling}&q=1", secrets_in(payload)) == "?p=***&q=1"
