"""Image registration by mutual information and normalized cross-correlation."""
