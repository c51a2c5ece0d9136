"""The gateway: HTTP API, DICOM listener, dashboard and CLI."""
