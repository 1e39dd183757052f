"""The app's own types run code as they are decoded and encoded, and that is part of the job."""

from dataclasses import dataclass

import pytest

from tests.support.waiting import wait_until

SLOW_TYPES = """
    from dataclasses import dataclass

    @dataclass
    class Order:
        blocks: bool

        def __post_init__(self):
            if self.blocks and is_open("worker"):
                note("start")
                pass_gate("never")

    @app.job(within="5s", timeout="1s", retry=once)
    def take(order: Order) -> None: ...

    @app.job(within="5s", timeout="1s", retry=once, keep="1h")
    def give() -> Order:
        order = Order(False)
        order.blocks = True
        return order

    @app.job(within="5s", timeout="1h")
    def take_slowly(order: Order) -> None: ...
"""


@pytest.mark.parametrize("name", ["take", pytest.param("give", marks=pytest.mark.slow)])
def test_a_type_that_blocks_times_its_job_out(local, name):
    shop = local.deploy(SLOW_TYPES)
    job = shop.take.enqueue(shop.Order(True)) if name == "take" else shop.give.enqueue()
    local.open_gate("worker")
    local.worker()
    local.wait_state(job, "dead")
    assert local.keys("start") == [""]
    assert "timed out" in local.meta(job).error


def test_a_type_that_blocks_holds_up_no_other_job(local):
    shop = local.deploy(SLOW_TYPES)
    blocked = shop.take_slowly.enqueue(shop.Order(True))
    local.open_gate("worker")
    local.worker()
    local.wait_for("start")
    assert shop.add.enqueue(1, 2).result("30s") == 3
    assert blocked.state() == "running"


@pytest.mark.parametrize("prefix", ["", "async "])
def test_a_job_that_is_out_of_time_once_it_is_decoded_is_not_called(local, prefix):
    shop = local.deploy(f"""
        from dataclasses import dataclass

        @dataclass
        class Order:
            def __post_init__(self):
                if is_open("worker"):
                    time.sleep(0.2)

        @app.job(within="5s", timeout=0.1, retry=once)
        {prefix}def take(order: Order) -> None:
            note("start")
    """)
    job = shop.take.enqueue(shop.Order())
    local.open_gate("worker")
    local.worker()
    wait_until(lambda: job.state() in ("dead", "done"), "it to end")
    assert local.keys("start") == []
    assert "timed out" in local.meta(job).error


def test_a_result_whose_type_exits_does_not_make_its_job_run_again(desk):
    @dataclass
    class Receipt:
        exits: bool

        def __post_init__(self):
            if self.exits:
                raise SystemExit

    def charge(key) -> Receipt:
        receipt = Receipt(False)
        receipt.exits = True
        return receipt

    job = desk.job(charge, keep="1h").enqueue("x")
    assert (desk.drain(), job.state()) == (["x"], "done")
