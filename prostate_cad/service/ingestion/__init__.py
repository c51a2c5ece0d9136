"""Durable storage and indexing of received instances."""
