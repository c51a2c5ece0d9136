"""Rendering of a result, for secondary captures and the dashboard."""
