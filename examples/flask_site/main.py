"""Flask with Duly. From this folder, run `duly run --app main:app` and `gunicorn main:site`."""

from flask import Flask, abort, current_app

import duly

app = duly.App()
site = Flask(__name__)
site.config["GREETING"] = "Welcome"


class InFlask(duly.Middleware):
    """Only for jobs that use `current_app`, or an extension that does."""

    def run(self, run: duly.Run):
        return site.app_context()


app.use(InFlask())


@app.job(within="5s", keep="1h")
def welcome(name: str) -> str:
    return f"{current_app.config['GREETING']}, {name}"


@site.post("/signups/<name>")
def sign_up(name: str):
    return {"job": welcome.enqueue(name).id}, 202


@site.get("/welcomes/<job_id>")
def follow(job_id: str):
    handle = app.get(job_id) or abort(404)
    state = handle.state()
    return {"state": state, "result": handle.result() if state == "done" else None}


@site.errorhandler(duly.Unavailable)
def try_later(error: duly.Unavailable):
    return {"error": "Try again shortly."}, 503
