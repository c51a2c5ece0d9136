"""The web dashboard. Its routes are read-only: every action button sends an API request."""
