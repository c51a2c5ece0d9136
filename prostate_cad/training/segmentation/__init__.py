"""Training and evaluation of the gland segmenters."""
