"""A fake result with known ground truth, on a small T2 series of any geometry. No model runs."""

from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
from pydicom import Dataset, uid
from scipy.spatial.transform import Rotation

from prostate_cad.dicom.loading.scan import read_scan
from prostate_cad.dicom.parsing.header import Instance
from prostate_cad.dicom.parsing.parser import read_header
from prostate_cad.dicom.selection.series import Selection, select_series
from prostate_cad.imaging.volume import Grid, Volume
from prostate_cad.results.document import Model, Result
from prostate_cad.results.findings import Candidate, Gland, ResultMaps
from tests.support.images import create_image, encode_dataset

STUDY_UID, FRAME_OF_REFERENCE_UID = "2.25.77", "2.25.78"
CENTRE_LPS = np.array([12.0, -20.0, 35.0])
CANDIDATE_RADIUS_MM = 5.0
# Row and column direction cosines.
DEFAULT_ORIENTATION = ((1, 0, 0), (0, 1, 0))
ORIENTATIONS = {
    "standard": DEFAULT_ORIENTATION,
    "rotated by 180 degrees": ((-1, 0, 0), (0, -1, 0)),
    "mirrored": ((-1, 0, 0), (0, 1, 0)),
    "transposed": ((0, 1, 0), (1, 0, 0)),
}
_SLICE_COUNT, _ROW_COUNT, _COLUMN_COUNT = 20, 71, 93
_SLICE_SPACING_MM, _ROW_SPACING_MM, _COLUMN_SPACING_MM = 2.5, 1.1, 0.8


def create_candidate(rank, offset_lps, side, zone, sector, **overrides):
    position_lps = tuple((CENTRE_LPS + offset_lps).tolist())
    defaults = {
        "likelihood": round(0.9 / rank, 3),
        "volume_ml": 0.524,
        "long_axis_mm": 10.2,
        "long_axis_ends_mm": (position_lps, position_lps),
        "slice": 10,
        "adc_mean": 700.0 + rank,
    }
    return Candidate(rank=rank, position_mm=position_lps, side=side, zone=zone, sector=sector, **defaults | overrides)


CANDIDATES = (
    create_candidate(1, (14, 9, 0), "left", "peripheral", "left mid PZpl", ktrans_per_min=0.31),
    create_candidate(2, (-10, -5, 6), "right", "transition", "right base TZa"),
    create_candidate(3, (1, -7, -8), "midline", "transition", "left apex AS", adc_mean=None),
)


def create_result(candidates=CANDIDATES, **overrides):
    defaults = {
        "study_instance_uid": STUDY_UID,
        "version": 1,
        "created_at": datetime(2025, 3, 4, 12, 30, tzinfo=UTC),
        "model": Model(name="fake", version="7", recipe="default", prevalence=0.3),
        "series": {},
        "likelihood": candidates[0].likelihood if candidates else 0.02,
        "gland": Gland(35.3, 20.1, 15.2, 52.0, 38.0, 34.0, tuple(CENTRE_LPS.tolist())),
        "psa_ng_ml": 7.5,
        "candidates": candidates,
        "warnings": ("Series «T2» is blurred.",),
        "methods": {},
    }
    return Result(**defaults | overrides)


def create_maps(t2, candidates=CANDIDATES):
    """Create maps with an ellipsoidal gland and a sphere at each candidate's position."""
    positions_lps = t2.grid.to_position_lps(np.moveaxis(np.indices(t2.grid.shape), 0, -1))

    def compute_ellipsoid_mask(centre_lps, radii_mm):
        return np.linalg.norm((positions_lps - centre_lps) / radii_mm, axis=-1) <= 1

    zones = compute_ellipsoid_mask(CENTRE_LPS, (26, 19, 17)).astype(np.uint8)
    zones[compute_ellipsoid_mask(CENTRE_LPS - (0, 3, 0), (18, 14, 14))] = 2
    ranks = np.zeros_like(zones)
    likelihood = np.zeros(zones.shape, np.float32)
    for candidate in candidates:
        sphere_mask = compute_ellipsoid_mask(candidate.position_mm, CANDIDATE_RADIUS_MM)
        ranks[sphere_mask], likelihood[sphere_mask] = candidate.rank, candidate.likelihood
    return ResultMaps(
        t2=t2.with_voxels((100 + 100.0 * zones).astype(np.float32)),
        zones=t2.with_voxels(zones),
        candidates=t2.with_voxels(ranks),
        likelihood=t2.with_voxels(likelihood),
        adc=t2.with_voxels(np.where(ranks, 700, 1600).astype(np.float32)),
        high_b=None,
    )


def create_blank_t2(orientation=DEFAULT_ORIENTATION, tilt_deg=(14, -6, 4)):
    """Create an oblique volume with non-square pixels and a non-square matrix."""
    row_cosines, column_cosines = Rotation.from_euler("xyz", tilt_deg, degrees=True).apply(orientation)
    directions = np.array([np.cross(row_cosines, column_cosines), column_cosines, row_cosines])
    steps = directions * [[_SLICE_SPACING_MM], [_ROW_SPACING_MM], [_COLUMN_SPACING_MM]]
    shape = (_SLICE_COUNT, _ROW_COUNT, _COLUMN_COUNT)
    origin_lps = CENTRE_LPS - (np.array(shape) - 1) / 2 @ steps
    return Volume(np.zeros(shape, np.float32), Grid(shape, origin_lps, steps))


def create_t2_series(orientation=DEFAULT_ORIENTATION, **attributes):
    grid = create_blank_t2(orientation).grid
    common_attributes = {
        "FrameOfReferenceUID": FRAME_OF_REFERENCE_UID,
        "ImageType": ["ORIGINAL", "PRIMARY", "M"],
        "ScanningSequence": "SE",
        "RepetitionTime": 5000,
        "EchoTime": 104,
        "ImageOrientationPatient": [f"{value:.7f}" for value in grid.axes_lps[[2, 1]].ravel()],
        "PixelSpacing": [_ROW_SPACING_MM, _COLUMN_SPACING_MM],
        "Rows": _ROW_COUNT,
        "Columns": _COLUMN_COUNT,
        "PixelData": np.arange(_ROW_COUNT * _COLUMN_COUNT, dtype=np.uint16).tobytes(),
    }
    return [
        create_image(
            STUDY_UID,
            z + 1,
            ImagePositionPatient=[f"{value:.4f}" for value in grid.to_position_lps([z, 0, 0])],
            **common_attributes | attributes,
        )
        for z in range(_SLICE_COUNT)
    ]


def to_multi_frame(series):
    """Convert `series` to one enhanced multi-frame image, with the slice order reversed."""

    def build_sequence(**attributes):
        dataset = Dataset()
        dataset.update(attributes)
        return [dataset]

    enhanced_image = series[0]
    enhanced_image.PerFrameFunctionalGroupsSequence = [
        build_sequence(PlanePositionSequence=build_sequence(ImagePositionPatient=image.ImagePositionPatient))[0]
        for image in reversed(series)
    ]
    enhanced_image.SharedFunctionalGroupsSequence = build_sequence(
        PlaneOrientationSequence=build_sequence(ImageOrientationPatient=enhanced_image.ImageOrientationPatient),
        PixelMeasuresSequence=build_sequence(PixelSpacing=enhanced_image.PixelSpacing),
    )
    enhanced_image.SOPClassUID, enhanced_image.NumberOfFrames = uid.EnhancedMRImageStorage, len(series)
    enhanced_image.PixelData *= len(series)
    del enhanced_image.ImagePositionPatient, enhanced_image.ImageOrientationPatient, enhanced_image.PixelSpacing
    return [enhanced_image]


@dataclass(frozen=True)
class FakeResult:
    result: Result
    maps: ResultMaps
    selection: Selection


def create_fake_result(directory, series, candidates=CANDIDATES, **overrides):
    directory.mkdir(exist_ok=True)
    instances = []
    for instance_index, dataset in enumerate(series):
        path = directory / f"{instance_index}.dcm"
        path.write_bytes(encode_dataset(dataset))
        instances.append(Instance(path, read_header(path)))
    selection = select_series(instances)
    maps = create_maps(read_scan(selection).t2, candidates)
    return FakeResult(create_result(candidates, **overrides), maps, selection)
