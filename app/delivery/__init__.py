"""Delivery of results to destinations, and of notifications to the webhook."""
