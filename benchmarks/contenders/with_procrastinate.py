import procrastinate
import psycopg

from benchmarks.contenders import JOBS, URL, count

app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=URL, max_size=16))


@app.task(name="noop")
async def noop(number):
    count(number)


def fill():
    with app.open():
        app.schema_manager.apply_schema()
        noop.batch_defer(*({"number": number} for number in range(JOBS)))
    with psycopg.connect(URL, autocommit=True) as connection:
        connection.execute("ANALYZE")


def work():
    app.run_worker(concurrency=16, delete_jobs="successful")
