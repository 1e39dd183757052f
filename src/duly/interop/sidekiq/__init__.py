"""Sidekiq 6 to 8."""
