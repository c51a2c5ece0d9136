"""Property tests: any input produces either a valid result or a `UserError`."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from prostate_cad.dicom.loading.directory import open_study
from prostate_cad.dicom.loading.scan import read_scan
from prostate_cad.dicom.parsing.header import FrameTimes, Header, MrProtocol, Scaling
from prostate_cad.dicom.parsing.parser import read_header
from prostate_cad.dicom.selection.series import select_series
from prostate_cad.errors import NotAnalysableError, UserError
from prostate_cad.imaging.scan import Role
from tests.support.rewriting import storage
from tests.support.rewriting.study import encode_image

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def allow_none(strategy):
    return st.none() | strategy


MAGNITUDES = st.sampled_from([0.0, 1e-30, 1.0, 3.0, 50.0, 100.0, 800.0, 5000.0, 2e9])
SIGNED_VALUES = MAGNITUDES | MAGNITUDES.map(lambda number: -number)
SCANNING_SEQUENCES = ["SE", "EP", "GR"]
IMAGE_TYPES = ["ORIGINAL", "DERIVED", "SECONDARY", "DIFFUSION", "ADC", "TRACEW", "CALC_BVALUE", "M"]
FRAME_CHANGES = st.fixed_dictionaries(
    {},
    optional={
        "position_lps": allow_none(st.tuples(SIGNED_VALUES, SIGNED_VALUES, SIGNED_VALUES)),
        "orientation": st.sampled_from([None, (1, 0, 0, 0, 1, 0), (0, 1, 0, 0, 0, -1)]),
        "b_value": allow_none(MAGNITUDES),
        "gradient": st.sampled_from([None, (1, 0, 0), (0, 1, 0)]),
        "protocol": st.builds(
            MrProtocol,
            image_type=st.lists(st.sampled_from(IMAGE_TYPES), max_size=4).map(tuple),
            scanning_sequence=st.lists(st.sampled_from(SCANNING_SEQUENCES), max_size=2).map(tuple),
            tr_ms=allow_none(MAGNITUDES),
            te_ms=allow_none(MAGNITUDES),
        ),
        "clocks": st.builds(FrameTimes, allow_none(MAGNITUDES), offset_s=allow_none(SIGNED_VALUES)),
        "scaling": st.builds(Scaling, SIGNED_VALUES.filter(bool), SIGNED_VALUES),
    },
)
HEADER_CHANGES = st.fixed_dictionaries(
    {},
    optional={
        "series_instance_uid": st.sampled_from(["1", "2"]),
        "series_number": allow_none(st.integers(0, 5)),
        "series_description": st.sampled_from(["", "ADC", "t2 fs", "calc", "pd"]),
        "frame_of_reference_uid": st.sampled_from(["", "1"]),
        "manufacturer": st.just("GE"),
    },
)
INDEX_RANGES = st.builds(
    lambda start, length: range(start, start + length),
    st.integers(0, 10).map(lambda series_index: 10 * series_index) | st.integers(0, 109),
    st.sampled_from([1, 9, 10, 20, 60]),
)


@pytest.fixture(scope="module")
def encoded_files(small_template):
    study = small_template.create_study()
    enhanced_image = storage.to_enhanced(study.dwi[:3])
    study.adc[0].file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    study.adc[1].file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    return [encode_image(image) for image in (study.dwi[5], enhanced_image, *study.adc[:2])]


@pytest.fixture(scope="module")
def instance_factory(small_template, tmp_path_factory):
    """A function that returns the instances, because Hypothesis prints every test argument."""
    with open_study(small_template.create_study(with_dce=True).write(tmp_path_factory.mktemp("study"))) as study_index:
        return lambda: study_index.instances


@settings(max_examples=500)
@given(
    file_index=st.integers(0, 3),
    edits=st.lists(st.tuples(st.integers(128, 2400), st.binary(min_size=1, max_size=6)), max_size=4),
)
def test_read_header_returns_serializable_header_or_rejects_corrupt_bytes(encoded_files, file_index, edits):
    file_bytes = bytearray(encoded_files[file_index])
    for offset, patch in edits:
        file_bytes[offset : offset + len(patch)] = patch

    with suppress(UserError):
        header = read_header(bytes(file_bytes))
        assert Header.from_json(header.to_json()) == header
        assert "\\u0000" not in header.to_json()


@settings(max_examples=150)
@given(
    edits=st.lists(st.tuples(INDEX_RANGES, HEADER_CHANGES, FRAME_CHANGES), max_size=3),
    removed_ranges=st.lists(INDEX_RANGES, max_size=2),
    overrides=st.dictionaries(st.sampled_from(Role), st.integers(0, 109), max_size=2),
)
def test_read_scan_returns_finite_scan_or_rejects_any_headers_in_any_order(
    instance_factory, edits, removed_ranges, overrides
):
    instances = instance_factory()
    for index_range, header_changes, frame_changes in edits:
        for index in set(index_range).intersection(range(len(instances))):
            header = instances[index].header
            header = replace(header, frames=(replace(header.frames[0], **frame_changes),), **header_changes)
            instances[index] = replace(instances[index], header=header)
    override_uids = {role: instances[index].header.series_instance_uid for role, index in overrides.items()}
    remaining_instances = [
        instance
        for index, instance in enumerate(instances)
        if not any(index in index_range for index_range in removed_ranges)
    ]

    selection = select_series(remaining_instances, overrides=override_uids)

    assert selection.fingerprint == select_series(remaining_instances[::-1], overrides=override_uids).fingerprint
    assert set(selection.usage_by_series) == {instance.header.series_instance_uid for instance in remaining_instances}
    assert all(bool(usage.roles) != bool(usage.unused_reason) for usage in selection.usage_by_series.values())
    with suppress(NotAnalysableError):
        scan = read_scan(selection)
        for volume in filter(None, (scan.t2, scan.adc, *scan.dwi.values())):
            assert np.isfinite(volume.voxels).all()
            assert volume.grid.voxel_ml > 0
