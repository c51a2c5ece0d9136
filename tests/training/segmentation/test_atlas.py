import numpy as np
import pytest

from prostate_cad.detection.segmentation.atlas import Atlas
from prostate_cad.detection.segmentation.segmenter import compute_dice
from prostate_cad.errors import UserError
from prostate_cad.training.segmentation.atlas import fit_atlas
from tests.support.glands import create_synthetic_example


def test_fit_atlas_segments_new_patient_and_masks_voxels_with_low_coverage(tmp_path):
    examples = [create_synthetic_example(seed) for seed in range(5)]
    examples[0].t2 = examples[0].t2.crop(np.s_[:, :, :38])
    fit_atlas(examples).save(tmp_path / Atlas.FILE_NAME)
    atlas, test_example = Atlas.load(tmp_path / Atlas.FILE_NAME), create_synthetic_example(9)
    assert compute_dice(atlas.segment(test_example.t2).voxels > 0, test_example.zones.voxels > 0) > 0.85
    coverage_row = atlas.templates[0].channels[1, 15, 36]
    assert (coverage_row[36 - 18], coverage_row[36 + 18]) == (1, 0)


def test_fit_atlas_counts_each_patient_once():
    with pytest.raises(UserError, match="at least 5 patients"):
        fit_atlas([create_synthetic_example(seed % 4) for seed in range(6)])


def test_fit_atlas_names_patient_in_error_for_empty_zones():
    example = create_synthetic_example(0)
    example.zones.voxels[:] = 0
    with pytest.raises(UserError, match=f"{example.patient} contain no gland"):
        fit_atlas([example])
