"""Celery, on Redis and RabbitMQ."""
