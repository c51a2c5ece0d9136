"""A study as pydicom data sets, which tests modify to emulate scanners and archives."""

from copy import deepcopy
from dataclasses import dataclass, field
from io import BytesIO

import numpy as np
from pydicom import dcmread, uid

from prostate_cad.dicom.synthetic.study import SyntheticOptions, generate_study

OBLIQUE_OPTIONS = SyntheticOptions(tilt_deg=8, pixel_ratio=1.15, with_dce=True)
"""Oblique slices and non-square pixels, so that tests detect swapped rows, columns and spacings."""
DCE_PHASE_COUNT = 6
_SERIES_FIELDS = ("t2", "dwi", "adc", "pd", "dce", "distractors")


@dataclass
class MutableStudy:
    t2: list
    dwi: list
    adc: list
    pd: list = field(default_factory=list)
    dce: list = field(default_factory=list)
    distractors: list = field(default_factory=list)
    """Images that selection must ignore."""

    @property
    def images(self):
        return [image for name in _SERIES_FIELDS for image in getattr(self, name)]

    @property
    def dwi_by_b_value(self):
        return _group_images(self.dwi, lambda image: image.true_b_value)

    @property
    def dce_by_time(self):
        """The images of each DCE phase, by seconds since the first phase."""
        first_time_s = parse_time_s(self.dce[0].AcquisitionTime)
        return _group_images(self.dce, lambda image: parse_time_s(image.AcquisitionTime) - first_time_s)

    def write(self, directory):
        directory.mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(self.images):
            image.file_meta.MediaStorageSOPInstanceUID = image.SOPInstanceUID
            image.file_meta.MediaStorageSOPClassUID = image.SOPClassUID
            image.save_as(directory / f"IM{index:04}", enforce_file_format=True)
        return directory


class StudyTemplate:
    """The encoded files of an unmodified study, from which each test creates a separate copy."""

    def __init__(self, **files):
        self._files = files

    @classmethod
    def from_synthetic(cls):
        files = {name: [] for name in _SERIES_FIELDS}
        for image in generate_study(OBLIQUE_OPTIONS):
            files[_SERIES_FIELDS[image.SeriesNumber - 1]].append(encode_image(image))
        return cls(**files | {"dce": files["dce"][: DCE_PHASE_COUNT * len(files["pd"])]})

    @classmethod
    def from_directory(cls, directory):
        """Load a Siemens study that has one axial T2, omitting its sagittal and coronal series."""

        def read_series_files(pattern, series_count=1):
            series_directories = sorted(directory.glob(pattern), key=lambda path: float(path.name.split("-")[0]))
            return [
                path.read_bytes()
                for series_directory in series_directories[:series_count]
                for path in sorted(series_directory.iterdir())
            ]

        return cls(
            t2=read_series_files("*t2tsetra*"),
            dwi=read_series_files("*ep2ddiff*"),
            adc=read_series_files("*ADC-*"),
            distractors=read_series_files("*CALCBVAL*"),
            pd=read_series_files("*PD ref*"),
            dce=read_series_files("*dynfast*", DCE_PHASE_COUNT),
        )

    def crop_slices(self, slice_count=10):
        """Keep only the central slices, which suffices to compare scans and halves the test time."""

        def select_central_files(files):
            z_positions = [dcmread(BytesIO(file_bytes)).ImagePositionPatient[2] for file_bytes in files]
            distinct_positions = sorted(set(z_positions))
            central_positions = distinct_positions[(len(distinct_positions) - slice_count) // 2 :][:slice_count]
            return [file_bytes for file_bytes, z in zip(files, z_positions, strict=True) if z in central_positions]

        return StudyTemplate(**{name: select_central_files(files) for name, files in self._files.items()})

    def create_study(self, *, with_dce=False):
        field_names = _SERIES_FIELDS if with_dce else ("t2", "dwi", "adc", "distractors")
        study = MutableStudy(
            **{name: [dcmread(BytesIO(file_bytes)) for file_bytes in self._files[name]] for name in field_names}
        )
        for image in study.dwi:
            b_value = image.get("DiffusionBValue") or image[0x0019100C].value
            image.true_b_value = float(b_value)
        return study


def encode_image(image):
    buffer = BytesIO()
    image.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def _group_images(images, get_key):
    images_by_key = {}
    for image in images:
        images_by_key.setdefault(get_key(image), []).append(image)
    return dict(sorted(images_by_key.items()))


def parse_time_s(dicom_time):
    return int(dicom_time[:2]) * 3600 + int(dicom_time[2:4]) * 60 + float(dicom_time[4:])


def format_time(time_s):
    minutes, second = divmod(time_s % 86400, 60)
    return f"{int(minutes // 60):02}{int(minutes % 60):02}{second:09.6f}"


def set_attributes(images, **attributes):
    """Set `attributes` by DICOM keyword. A value of None removes the attribute."""
    for image in images:
        for keyword, value in attributes.items():
            if value is None:
                image.pop(keyword, None)
            else:
                setattr(image, keyword, value)
    return images


def derive_uid(*parts):
    return uid.generate_uid(entropy_srcs=[repr(parts)])


def move_to_series(images, series_number, **attributes):
    series_uid = derive_uid(images[0].StudyInstanceUID, series_number)
    return set_attributes(images, SeriesInstanceUID=series_uid, SeriesNumber=series_number, **attributes)


def copy_images(images, label, **attributes):
    """Return copies in the same series, with SOPInstanceUIDs derived from `label`."""
    copies = [deepcopy(image) for image in images]
    for image in copies:
        image.SOPInstanceUID = derive_uid(image.SOPInstanceUID, label)
    return set_attributes(copies, **attributes)


def create_later_series(images, series_number, delay_s=600, **attributes):
    """Return a copy acquired `delay_s` later, which selection by recency alone would prefer."""
    copies = move_to_series(copy_images(images, series_number), series_number, **attributes)
    for image in copies:
        image.AcquisitionTime = format_time(parse_time_s(image.AcquisitionTime) + delay_s)
    return copies


def create_distractor(images, series_number, **attributes):
    """Return a later series with different pixels, so that selecting it changes the scan."""
    return transform_pixels(create_later_series(images, series_number, **attributes), lambda pixels: pixels[::-1] // 2)


def transform_pixels(images, transform):
    for image in images:
        dtype = "<i2" if image.PixelRepresentation else "<u2"
        pixels = transform(np.frombuffer(image.PixelData, dtype).reshape(image.Rows, image.Columns))
        image.Rows, image.Columns = pixels.shape
        image.PixelData = pixels.astype("<i2" if pixels.dtype.kind == "i" else "<u2").tobytes()
        set_attributes([image], SmallestImagePixelValue=None, LargestImagePixelValue=None)
    return images


def to_decimal_strings(values):
    return [f"{value:.7f}" for value in values]


def sort_by_z(images):
    return sorted(images, key=lambda image: image.ImagePositionPatient[2])


def get_series_uid(images):
    return images[0].SeriesInstanceUID


def stack_pixels(images):
    return np.stack([image.pixel_array for image in sort_by_z(images)])


def translate_images(images, offset_lps):
    for image in images:
        image.ImagePositionPatient = to_decimal_strings(np.add(image.ImagePositionPatient, offset_lps))
