"""The voxel values of a zone label image. The background is 0."""

PERIPHERAL_ZONE = 1
TRANSITION_ZONE = 2
