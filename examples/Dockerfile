# An image for an app that uses Duly. One image serves every process that `duly deploy` prints.
FROM python:3.13-slim AS build
# Git is for a requirement like `duly[postgres,web,kubernetes] @ git+https://...`.
RUN apt-get update && apt-get install -y --no-install-recommends git
RUN python -m venv /venv
COPY requirements.txt .
RUN /venv/bin/pip install --no-cache-dir --requirement requirements.txt

FROM python:3.13-slim
ENV PATH=/venv/bin:$PATH PYTHONUNBUFFERED=1
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --create-home app
COPY --from=build /venv /venv
WORKDIR /app
# Copy the .dockerignore from beside this file, or the secrets in .env end up in the image.
COPY . .
# This image ships its standard library uncompiled, which would slow every worker's boot.
RUN python -m compileall -q /usr/local/lib . || true
USER 10001
# As process 1, a worker would miss a TERM that came while Python was starting.
ENTRYPOINT ["tini", "--"]
CMD ["duly", "worker"]
