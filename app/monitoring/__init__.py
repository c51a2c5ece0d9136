"""Service health for readiness probes, Prometheus, the dashboard and the CLI."""
