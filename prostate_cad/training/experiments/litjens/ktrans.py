"""Comparison of the fitted Ktrans with the map supplied in the data set."""

from functools import partial

import numpy as np
from scipy.stats import spearmanr

from prostate_cad.imaging.scan import MrSequence
from prostate_cad.training import report
from prostate_cad.training.cases import LabelledCase
from prostate_cad.training.feature_store import FeatureStore
from prostate_cad.training.progress import track_progress


def build_ktrans_sections(store: FeatureStore) -> list[report.Section]:
    """Return one section, or none if no study has both a DCE series and a supplied map."""
    dce_variants = (variant for variant in store.config.recipe.variants if MrSequence.DCE in variant)
    study_by_name = {study.case.name: study for variant in dce_variants for study in store.get_studies(variant)}
    studies = [study for study in study_by_name.values() if study.case.ktrans_file]
    rows = [
        store.get_or_compute_entry("ktrans", study.maps_path.name, partial(_compare_ktrans, store, study.case))
        for study in track_progress(studies, "Ktrans", store.on_progress)
    ]
    if not rows:
        return []
    columns = ["Case", "Spearman", "Concentration", "Input function"]
    median_rho = np.median([row[1] for row in rows])
    note = f"Spearman correlation inside the gland. The median of these {len(rows)} studies is {median_rho:.3f}."
    return [report.Section("Kinetics", [report.Table("Against the supplied Ktrans", columns, rows, note)])]


def _compare_ktrans(store: FeatureStore, case: LabelledCase) -> tuple[str, float, str, str]:
    preprocessed_scan = store.preprocess_case(case)
    kinetics, supplied_ktrans = preprocessed_scan.kinetics, case.ktrans
    assert kinetics is not None
    assert supplied_ktrans is not None
    fitted_ktrans = kinetics.ktrans_per_min
    gland_mask = (case.zones or preprocessed_scan.zones).resample(fitted_ktrans.grid, nearest=True).voxels > 0
    rho = spearmanr(
        fitted_ktrans.voxels[gland_mask], supplied_ktrans.resample(fitted_ktrans.grid).voxels[gland_mask]
    ).statistic
    return case.name, float(rho), kinetics.methods["concentration"], kinetics.methods["input_function"]
