"""Read-only queries for the API, the dashboard and monitoring."""
