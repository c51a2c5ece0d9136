"""Lesion detection: gland segmentation, preprocessing, features and classifiers."""
