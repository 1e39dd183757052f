"""Duly has no models, but Django tells only an app with this module about `migrate`."""
