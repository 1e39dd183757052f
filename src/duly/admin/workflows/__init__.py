"""Listing, showing and cancelling workflows."""
