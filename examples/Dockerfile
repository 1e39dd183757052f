# An image for an app that uses Duly. One image serves every process that `duly deploy` prints.
FROM python:3.13-slim AS build
# Git is for a requirement like `duly[postgres,web,kubernetes] @ git+https://...`.
RUN apt-get update && apt-get install -y --no-install-recommends git
RUN python -m venv /venv
COPY requirements.txt .
RUN /venv/bin/pip install --no-cache-dir --requirement requirements.txt

FROM python:3.13-slim
ENV PATH=/venv/bin:$PATH PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --create-home app
COPY --from=build /venv /venv
WORKDIR /app
# List .env in .dockerignore, or its secrets end up in the image.
COPY . .
# Compiled now, so that no new worker has to.
RUN python -m compileall -q .
USER 10001
# With no shell in between, so that TERM reaches the worker.
CMD ["duly", "worker"]
