"""The HTTP API. Routes authorize the request and delegate to the service layer."""
