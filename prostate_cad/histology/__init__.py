"""Lesion labels from a pathologist's annotations of whole-mount sections."""
