"""The job and delivery queues, and the worker registry."""
