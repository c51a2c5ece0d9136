"""Voxel and region features, with one module per feature family."""
