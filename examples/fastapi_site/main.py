"""FastAPI with Duly. From this folder, run `duly run --app main:app` and `uvicorn main:api`."""

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse

import duly

app = duly.App()
api = FastAPI()
api.mount("/jobs", duly.dashboard(app))


@app.job(within="5s", keep="1h")
async def welcome(name: str) -> str:
    return f"Welcome, {name}"


@api.post("/signups/{name}", status_code=202)
async def sign_up(name: str) -> dict[str, str]:
    handle = await welcome.aenqueue(name)
    return {"job": handle.id}


@api.get("/welcomes/{job_id}")
def follow(job_id: str) -> dict[str, str | None]:  # Not async, since these calls block.
    if (handle := app.get(job_id)) is None:
        raise HTTPException(404)
    state = handle.state()
    return {"state": state, "result": handle.result() if state == "done" else None}


@api.exception_handler(duly.Unavailable)
def try_later(request: Request, error: duly.Unavailable) -> JSONResponse:
    return JSONResponse({"error": "Try again shortly."}, 503)
