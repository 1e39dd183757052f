site_name: Duly
site_description: Background jobs for Python that start on time.
theme:
  name: readthedocs
  highlightjs: false # It would be loaded from another host.
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - README.md
  - Starting: [tutorial.md, django.md, fastapi-and-flask.md]
  - Moving over: [from-celery.md, celery-queues.md, from-sidekiq.md, celery.md, sidekiq.md]
  - Writing jobs: [jobs.md, retries.md, arguments.md, process-slots.md, steps.md, batches.md, async.md, safe-jobs.md, testing.md, transactions.md, hooks.md, middleware.md]
  - When they run: [cron.md, unique.md, limits.md, workflows.md, routing.md]
  - Targets: [queues.md, scaling.md, job-logs.md]
  - Back ends: [stores.md, postgres.md, mysql.md, mongodb.md, redis.md, brokers.md, sqs.md, rabbitmq.md]
  - Production:
      [checklist.md, upgrading.md, workers.md, logging.md, deploying.md, kubernetes.md, ecs.md, heroku.md, other-platforms.md]
  - On call: [operating.md, history.md, dead-letters.md, dashboard.md, alerts.md, monitoring.md, sentry.md, secrets.md]
  - Reference: [guarantees.md, api.md, commands.md, json.md, performance.md, architecture.md, storage.md]
