"""Minimal labelled cases on disk."""

import numpy as np

from prostate_cad.imaging.volume import Grid, Volume

GRID = Grid.create_axial((4, 8, 8), (3, 10, 10))


def write_image(path, value=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    Volume(np.full(GRID.shape, value, np.int16), GRID).write(path)


def write_cases(directory, *names):
    for name in names:
        write_image(directory / name / "t2.nii.gz")
