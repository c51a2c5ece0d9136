"""Coded concepts, and the segments shared by the SR, the SEG and the RT structure set."""

from dataclasses import dataclass

import numpy as np
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from prostate_cad.imaging.volume import Array
from prostate_cad.imaging.zones import PERIPHERAL_ZONE, TRANSITION_ZONE
from prostate_cad.rendering import style
from prostate_cad.results import text_report
from prostate_cad.results.document import Result
from prostate_cad.results.findings import Candidate, ResultMaps

PROSTATE = Code("41216001", "SCT", "Prostate")
LESION = Code("52988006", "SCT", "Lesion")
ANATOMY = Code("91723000", "SCT", "Anatomical Structure")
ABNORMALITY = Code("49755003", "SCT", "Morphologically Abnormal Structure")
PROBABILITY_OF_CANCER = Code("111047", "DCM", "Probability of cancer")
NO_UNITS = Code("1", "UCUM", "no units")
ZONES = {
    "peripheral": Code("279706003", "SCT", "Peripheral zone of the prostate"),
    "transition": Code("399384005", "SCT", "Transition zone of the prostate"),
}

_LEVEL_KEYWORDS = {"base": "Basal", "mid": "Middle", "apex": "Apical"}
_SECTOR_KEYWORDS = {
    "PZa": "{side}Anterior{level}PeripheralZoneOfProstate",
    "PZpl": "{side}Posterolateral{level}PeripheralZoneOfProstate",
    "PZpm": "{side}Posteromedial{level}PeripheralZoneOfProstate",
    "TZa": "{side}Anterior{level}TransitionZoneOfProstate",
    "TZp": "{side}Posterior{level}TransitionZoneOfProstate",
    "AS": "{side}{level}AnteriorFibromuscularStromaOfProstate",
    "CZ": "CentralZoneOf{side}HalfProstate",
}


def get_sector_code(sector: str) -> Code:
    """Return the code of the PI-RADS v2.1 `sector`, from CID 6304."""
    side, level, region = sector.split()
    keyword = _SECTOR_KEYWORDS[region].format(side=side.capitalize(), level=_LEVEL_KEYWORDS[level])
    code: Code = getattr(codes.SCT, keyword)
    return code


@dataclass(frozen=True)
class Segment:
    number: int
    name: str
    type_code: Code
    colour: style.Colour
    volume_ml: float
    zone_label: int | None = None
    candidate: Candidate | None = None

    @property
    def category(self) -> Code:
        return ABNORMALITY if self.candidate else ANATOMY

    @property
    def description(self) -> str:
        if self.candidate is None:
            return f"{self.volume_ml:.1f} mL"
        likelihood = text_report.format_percent(self.candidate.likelihood)
        return f"{text_report.format_location(self.candidate)}, likelihood {likelihood}"

    def get_mask(self, maps: ResultMaps) -> Array:
        if self.candidate:
            return np.asarray(maps.candidates.voxels == self.candidate.rank)
        zones = maps.zones.voxels
        return np.asarray(zones > 0 if self.zone_label is None else zones == self.zone_label)


def build_segments(result: Result) -> list[Segment]:
    """Return the segments of the gland, its two zones, and the candidates in rank order."""
    gland = result.gland
    anatomy_segments = [
        Segment(1, "Prostate", PROSTATE, style.GLAND_COLOUR, gland.volume_ml),
        Segment(2, "Peripheral zone", ZONES["peripheral"], style.PZ_COLOUR, gland.peripheral_zone_ml, PERIPHERAL_ZONE),
        Segment(3, "Transition zone", ZONES["transition"], style.TZ_COLOUR, gland.transition_zone_ml, TRANSITION_ZONE),
    ]
    return anatomy_segments + [
        Segment(
            len(anatomy_segments) + candidate.rank,
            f"Candidate {candidate.rank}",
            LESION,
            style.CANDIDATE_COLOUR,
            candidate.volume_ml,
            candidate=candidate,
        )
        for candidate in result.candidates
    ]
