"""Export of results as DICOM objects. The entry point is the `objects` module."""
