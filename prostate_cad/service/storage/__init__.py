"""The files of the data directory."""
