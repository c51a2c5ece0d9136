"""MANTRA, the active shape model of Viswanath 2009, section 2.3, in three dimensions.

Positions in this package are (z, y, x) offsets in mm from the first voxel of a canonical image.
"""

from prostate_cad.detection.segmentation.mantra.model import Mantra

__all__ = ["Mantra"]
