"""Parsing of DICOM files and zip archives into headers."""
