"""Evaluation of detectors, segmenters and motion correction."""
