"""Conversion of DICOM files to volumes, and of results to DICOM objects."""
