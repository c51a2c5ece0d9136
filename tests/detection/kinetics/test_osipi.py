"""Comparisons with the OSIPI reference curves."""

import csv

import numpy as np
import pytest

from prostate_cad.detection.kinetics.concentration import compute_concentration
from prostate_cad.detection.kinetics.input_function import compute_parker_aif
from prostate_cad.detection.kinetics.tofts import PlasmaCurve, fit_tofts
from prostate_cad.imaging.scan import SequenceTiming


@pytest.fixture
def table_reader(unpack_archive):
    def read_rows(file_name):
        with next(unpack_archive("osipi").rglob(file_name)).open(encoding="utf-8-sig") as file:
            return [
                {key: np.array(text.split(), float) for key, text in row.items() if key != "label"}
                for row in csv.DictReader(file)
            ]

    return read_rows


def test_fit_tofts_matches_reference_at_each_noise_level(table_reader):
    rows = table_reader("dce_DRO_data_tofts.csv")
    assert len(rows) == 25
    for row in rows:
        fit = fit_tofts(row["C"][None], row["t"], PlasmaCurve(row["ta"], row["ca"]))
        np.testing.assert_allclose(fit.ktrans_per_min, row["Ktrans"], atol=0.005, rtol=0.1)
        np.testing.assert_allclose(fit.ve, row["ve"], atol=0.05, rtol=0)


def test_compute_concentration_matches_reference(table_reader):
    rows = table_reader("SI2Conc_data.csv")
    assert len(rows) == 5
    for row in rows:
        # OSIPI excludes the first frame.
        baseline = row["s"][1 : int(row["numbaselinepts"][0])].mean()
        timing = SequenceTiming(1000 * row["TR"][0], 0, row["FA"][0])
        concentration_millimolar = compute_concentration(row["s"] / baseline, row["T1base"], timing, row["r1"][0])
        np.testing.assert_allclose(concentration_millimolar, row["conc"], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("file_name", ["ParkerAIF_ref.csv", "ParkerAIF_ref_with_delay.csv"])
def test_parker_aif_matches_reference(table_reader, file_name):
    time_min, delay_s, blood_millimolar = np.array(
        [(row["time"][0], row["delay"][0], row["Cb"][0]) for row in table_reader(file_name)]
    ).T
    elapsed_min = time_min - delay_s / 60
    post_arrival_mask = elapsed_min >= 0
    np.testing.assert_allclose(
        compute_parker_aif(elapsed_min[post_arrival_mask]), blood_millimolar[post_arrival_mask], atol=1e-4, rtol=0.01
    )
