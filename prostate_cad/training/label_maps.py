"""Label maps without images (`shapes.npz`, `shapes.csv`): training data for shape, size and location."""

import csv
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from prostate_cad.imaging.volume import Array, Grid, Volume
from prostate_cad.training.cases import SIGNIFICANT_ISUP

_SPACING_MM = (3.0, 1.0, 1.0)
_LESION_BIT = 4


@dataclass(frozen=True, eq=False)
class LabelMap:
    labels: Array
    """The zone label, with `_LESION_BIT` set inside a segmented lesion."""
    is_significant: bool

    @property
    def zones(self) -> Volume:
        return Volume(self.labels & (_LESION_BIT - 1), Grid.create_axial(self.labels.shape, _SPACING_MM))

    @property
    def lesions(self) -> Array:
        return self.labels >= _LESION_BIT


def read_label_maps(directory: Path, excluded_patients: Collection[str]) -> list[LabelMap]:
    """Return the label maps in `directory`, if any, except those of `excluded_patients`."""
    if not (directory / "shapes.npz").is_file():
        return []
    with (directory / "shapes.csv").open(newline="", encoding="utf-8-sig") as csv_file:
        rows = list(csv.DictReader(csv_file))
    with np.load(directory / "shapes.npz") as archive:
        return [
            LabelMap(labels, int(row["isup"]) >= SIGNIFICANT_ISUP)
            for labels, row in zip(archive["labels"], rows, strict=True)
            if row["case"] not in excluded_patients and labels.any()
        ]
