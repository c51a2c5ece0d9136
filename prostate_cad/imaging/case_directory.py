"""Case directories: one image file per role, an optional `ktrans`, and `acquisition.json`."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np
from pydantic import BaseModel, NonNegativeFloat, PositiveFloat, ValidationError

from prostate_cad.errors import NotAnalysableError, UnreadableFileError
from prostate_cad.imaging.scan import DceSeries, MrSequence, Role, Scan, SequenceTiming
from prostate_cad.imaging.volume import Volume, read_frames, read_volume

T = TypeVar("T")

IMAGE_SUFFIXES = (".nii.gz", ".nii", ".mha", ".nrrd")
ACQUISITION_FILE = "acquisition.json"
_MAX_DWI_SIGNAL_RATIO = 1.2


class _SeriesMetadata(BaseModel):
    tr_ms: PositiveFloat | None = None
    te_ms: PositiveFloat | None = None
    flip_deg: PositiveFloat | None = None
    b_value: NonNegativeFloat | None = None
    b_values: list[NonNegativeFloat] = []
    times_s: list[float] = []


class _AcquisitionMetadata(BaseModel):
    field_strength_t: PositiveFloat | None = None
    t2: _SeriesMetadata = _SeriesMetadata()
    pd: _SeriesMetadata = _SeriesMetadata()
    dwi: _SeriesMetadata = _SeriesMetadata()
    hbv: _SeriesMetadata = _SeriesMetadata()
    dce: _SeriesMetadata = _SeriesMetadata()


def find_image(directory: Path, stem: str) -> Path | None:
    paths = (directory / f"{stem}{suffix}" for suffix in IMAGE_SUFFIXES)
    return next((path for path in paths if path.is_file()), None)


def is_case_directory(directory: Path) -> bool:
    return any(find_image(directory, role) for role in Role)


def read_case_directory(directory: Path, sequences: frozenset[MrSequence] = frozenset(MrSequence)) -> Scan:
    """Read the T2 and each of `sequences` that is present in `directory`."""
    unusable_reasons: dict[MrSequence, str] = {}

    def read_optional_image(stem: str, sequence: MrSequence, read_file: Callable[[Path], T]) -> T | None:
        path = find_image(directory, stem) if sequence in sequences else None
        try:
            return read_file(path) if path else None
        except (NotAnalysableError, UnreadableFileError) as error:
            if sequence is MrSequence.DIFFUSION:
                raise
            unusable_reasons[sequence] = str(error)
            return None

    t2_path = find_image(directory, Role.T2)
    if t2_path is None:
        raise NotAnalysableError("The axial T2 is missing: the case directory has no t2.nii.gz.")
    acquisition = _read_acquisition(directory / ACQUISITION_FILE)
    metadata_by_role = {Role.T2: acquisition.t2, Role.PROTON_DENSITY: acquisition.pd, Role.DCE: acquisition.dce}
    return Scan(
        t2=read_volume(t2_path),
        adc=read_optional_image(Role.ADC, MrSequence.DIFFUSION, read_volume),
        dwi=read_optional_image(Role.DWI, MrSequence.DIFFUSION, partial(_read_dwi, acquisition.dwi.b_values)) or {},
        high_b=read_optional_image(Role.HIGH_B, MrSequence.DIFFUSION, read_volume),
        high_b_value=acquisition.hbv.b_value,
        proton_density=read_optional_image(Role.PROTON_DENSITY, MrSequence.PROTON_DENSITY, read_volume),
        dce=read_optional_image(Role.DCE, MrSequence.DCE, partial(_read_dce, acquisition.dce.times_s)),
        ktrans=read_optional_image(MrSequence.KTRANS, MrSequence.KTRANS, read_volume),
        timings={
            role: SequenceTiming(metadata.tr_ms, metadata.te_ms, metadata.flip_deg)
            for role, metadata in metadata_by_role.items()
            if metadata.tr_ms and metadata.te_ms and metadata.flip_deg
        },
        field_strength_t=acquisition.field_strength_t,
        unusable_reasons=unusable_reasons,
    )


def _read_acquisition(path: Path) -> _AcquisitionMetadata:
    if not path.is_file():
        return _AcquisitionMetadata()
    try:
        return _AcquisitionMetadata.model_validate_json(path.read_text("utf-8-sig", "replace"))
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "the JSON syntax"
        raise NotAnalysableError(f"{path.name} has an error in {location}: {first_error['msg']}.") from error


def _read_labelled_frames(path: Path, frame_values: list[float], metadata_key: str) -> list[Volume]:
    frames = read_frames(path)
    if not len(frames) == len(frame_values) == len(set(frame_values)):
        raise NotAnalysableError(
            f"{path.name} contains {len(frames)} volumes, so {ACQUISITION_FILE} must list as many "
            f"different values under {metadata_key}; it lists {len(set(frame_values))}."
        )
    return frames


def _read_dwi(b_values: list[float], path: Path) -> dict[float, Volume]:
    images = dict(zip(b_values, _read_labelled_frames(path, b_values, "dwi.b_values"), strict=True))
    mean_signals = [images[b_value].voxels.mean() for b_value in sorted(images)]
    if any(
        higher_b_signal > _MAX_DWI_SIGNAL_RATIO * lower_b_signal
        for lower_b_signal, higher_b_signal in pairwise(mean_signals)
    ):
        raise NotAnalysableError(
            f"In {path.name} the signal rises with b. {ACQUISITION_FILE} must list dwi.b_values ({b_values}) "
            "in the order of the volumes."
        )
    return images


def _read_dce(times_s: list[float], path: Path) -> DceSeries:
    frames = _read_labelled_frames(path, times_s, "dce.times_s")
    signal = np.stack([frames[index].voxels for index in np.argsort(times_s)])
    return DceSeries(signal, frames[0].grid, np.sort(times_s) - min(times_s))
