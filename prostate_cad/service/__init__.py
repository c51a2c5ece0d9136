"""The service layer: database, file storage, ingestion, queues, queries and commands."""
