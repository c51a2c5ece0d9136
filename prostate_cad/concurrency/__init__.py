"""Periodic tasks, child processes and parallel maps."""
