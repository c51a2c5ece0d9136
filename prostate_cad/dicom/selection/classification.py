"""Image classification by acquisition parameters, with SeriesDescription as the fallback."""

import math
import re
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache

from prostate_cad.dicom.parsing.header import MrProtocol


class ImageCategory(Enum):
    """Image categories. Each value is public text that follows "It is " in `unused_reason`."""

    T2 = "T2-weighted"
    UNKNOWN_SPIN_ECHO = "a spin echo whose weighting is not stated"
    DIFFUSION = "diffusion-weighted"
    CALCULATED_B = "a calculated diffusion image; high b is computed from acquired images instead"
    ADC = "an ADC map"
    UNLABELLED_MAP = "a derived diffusion map that does not say what it holds"
    GRADIENT_ECHO = "a T1-weighted gradient echo"
    PROTON_DENSITY = "a proton-density gradient echo"

    LOCALIZER = "a localizer"
    DISPLAY_IMAGE = "a projection, screenshot or colour picture"
    MOSAIC = "a mosaic"
    NON_MAGNITUDE = "a phase, real or imaginary image"
    SUBTRACTION = "a subtraction"
    OTHER_MAP = "a derived map, such as exponential ADC or FA"
    DIXON_SECONDARY = "the fat or opposed-phase image of a Dixon scan"
    FAT_SUPPRESSED = "fat-suppressed or inversion-prepared"
    OTHER_WEIGHTING = "not T2-weighted, diffusion-weighted or dynamic"


@dataclass(frozen=True)
class SeriesProperties:
    """The series-level inputs to the classification of an image."""

    description: str
    has_diffusion_weighting: bool
    is_single_volume: bool


_IMAGE_TYPES_BY_CATEGORY = {
    ImageCategory.LOCALIZER: "LOCALIZER SCOUT",
    ImageCategory.MOSAIC: "MOSAIC",
    ImageCategory.DISPLAY_IMAGE: "SCREEN_SAVE PROJECTION_IMAGE MIP MIP_TRA MIP_COR MIP_SAG MAX_IP COLLAPSE",
    ImageCategory.NON_MAGNITUDE: "P R I PHASE REAL IMAGINARY",
    ImageCategory.SUBTRACTION: "SUB SUBTRACTION SUBTRACT",
    ImageCategory.OTHER_MAP: "EADC EXP EXPONENTIAL FA COLFA TENSOR TENSOR_B0 DIFFUSION_ANISO "
    "DIFFUSION_ATTNTD T1_MAP T2_MAP T2_STAR_MAP FIELD_MAP",
    ImageCategory.DIXON_SECONDARY: "F FAT OP OPP_PHASE OUT_PHASE OUT_OF_PHASE",
    ImageCategory.ADC: "ADC ADC_MAP",
    ImageCategory.CALCULATED_B: "CALC_BVALUE CALC_BVAL SYNTHETIC",
}
_TRACE_TYPES = {"TRACEW", "TRACE", "ISOTROPIC", "DIFFUSION_ISO", "CMB"}
_B_RANGE_PATTERN = re.compile(r"_b\d+_\d+")


def _compile_word_pattern(pattern: str) -> re.Pattern[str]:
    """Compile `pattern` to match only whole words, so that `fs` matches `t2_tse_fs` but not `T2 FSE`."""
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])", re.IGNORECASE)


T2_PATTERN = _compile_word_pattern(r"[a-z]?t2[a-z]*")
PROTON_DENSITY_PATTERN = _compile_word_pattern(r"pdw?|proton[a-z]*")
LOCALIZER_PATTERN = _compile_word_pattern(r"loc|locali[sz]er|scout|survey")
FAT_SUPPRESSION_PATTERN = _compile_word_pattern(r"(?<!no.)(?<!non.)(?:fs|fat.?sat[a-z]*|spair|spir|stir|tirm)")
NON_ADC_MAP_PATTERN = _compile_word_pattern(r"eadc|exp|exponenti[a-z]+|fa|fractional")
_T1_PATTERN = _compile_word_pattern(r"[a-z]?t1[a-z]*")
_ADC_PATTERN = re.compile(r"adc|apparent.diff", re.IGNORECASE)
_DIFFUSION_PATTERN = _compile_word_pattern(r"[a-z]?dwi?|diff[a-z]*|dti")
_CALCULATED_PATTERN = re.compile(r"calc|synth|comput|(?<![a-z])[cs]dwi", re.IGNORECASE)
_SUBTRACTION_PATTERN = _compile_word_pattern(r"sub|subtra[a-z]*")

# Clinical T2 scans have an echo time of 80 to 140 ms; 3-D scans report up to about 400 ms.
_T2_TE_RANGE_MS = (60, 500)
_MIN_T2_TR_MS = 1000
_MAX_GRADIENT_ECHO_TE_MS = 15
# With a long repetition time and a small flip angle, the signal is almost independent of T1.
_MIN_PD_TR_MS = 200
_MAX_PD_FLIP_DEG = 30
_MIN_CALCULATED_B = 1000


@lru_cache(maxsize=1024)
def classify_image(
    protocol: MrProtocol, sequence_name: str, b_value: float | None, series: SeriesProperties
) -> ImageCategory:
    terms = {term.replace(" ", "_") for term in protocol.image_type[2:]}
    for category, image_types in _IMAGE_TYPES_BY_CATEGORY.items():
        if not terms.isdisjoint(image_types.split()):
            return category
    if _is_diffusion(protocol, terms, series):
        return _classify_diffusion(protocol, terms, sequence_name, b_value, series)
    if protocol.is_derived and _SUBTRACTION_PATTERN.search(series.description):
        return ImageCategory.SUBTRACTION
    if "PROCESSED" in terms:
        return ImageCategory.OTHER_MAP
    if _is_gradient_echo(protocol):
        return _classify_gradient_echo(protocol, series)
    if protocol.is_fat_suppressed or not terms.isdisjoint({"W", "WATER"}) or _has_inversion(protocol):
        return ImageCategory.FAT_SUPPRESSED
    return _classify_spin_echo(protocol, series)


def _is_diffusion(protocol: MrProtocol, terms: set[str], series: SeriesProperties) -> bool:
    if series.has_diffusion_weighting or "DIFFUSION" in terms:
        return True
    if "EP" in protocol.scanning_sequence:
        return (protocol.te_ms or math.inf) > 2 * _MAX_GRADIENT_ECHO_TE_MS
    # Workstations omit the acquisition parameters from derived maps.
    lacks_parameters = protocol.te_ms is None or protocol.is_derived
    description = series.description
    return lacks_parameters and bool(_ADC_PATTERN.search(description) or _DIFFUSION_PATTERN.search(description))


def _classify_diffusion(
    protocol: MrProtocol, terms: set[str], sequence_name: str, b_value: float | None, series: SeriesProperties
) -> ImageCategory:
    is_trace = not terms.isdisjoint(_TRACE_TYPES)
    has_b_range = _B_RANGE_PATTERN.search(sequence_name)
    can_be_calculated = series.is_single_volume and (b_value is None or b_value >= _MIN_CALCULATED_B)
    has_calculated_description = can_be_calculated and _CALCULATED_PATTERN.search(series.description)
    if is_trace:
        return ImageCategory.CALCULATED_B if has_b_range or has_calculated_description else ImageCategory.DIFFUSION
    if series.is_single_volume and NON_ADC_MAP_PATTERN.search(series.description):
        return ImageCategory.OTHER_MAP
    if series.is_single_volume and _ADC_PATTERN.search(series.description):
        return ImageCategory.ADC
    if has_calculated_description:
        return ImageCategory.CALCULATED_B
    # GE's maps keep the b-value of their source. Multi-frame conversion drops the image type.
    is_processed = "SECONDARY" in protocol.image_type and series.is_single_volume
    lacks_b_value = b_value is None and (series.is_single_volume or series.has_diffusion_weighting)
    is_map = has_b_range or (protocol.is_derived and (is_processed or lacks_b_value))
    return ImageCategory.UNLABELLED_MAP if is_map else ImageCategory.DIFFUSION


def _is_gradient_echo(protocol: MrProtocol) -> bool:
    if "SE" in protocol.scanning_sequence:
        return False
    # GE sets ScanningSequence to RM (research mode) for many sequences.
    has_short_tr = protocol.tr_ms is not None and protocol.tr_ms < _MIN_PD_TR_MS
    return "GR" in protocol.scanning_sequence or has_short_tr


def _classify_gradient_echo(protocol: MrProtocol, series: SeriesProperties) -> ImageCategory:
    if (protocol.te_ms or 0) > _MAX_GRADIENT_ECHO_TE_MS:
        return ImageCategory.OTHER_WEIGHTING
    is_fully_relaxed = (protocol.tr_ms or 0) >= _MIN_PD_TR_MS and not _has_inversion(protocol)
    has_small_flip = (protocol.flip_deg or 0) <= _MAX_PD_FLIP_DEG
    is_pd = is_fully_relaxed or PROTON_DENSITY_PATTERN.search(series.description)
    is_pd_volume = is_pd and has_small_flip and series.is_single_volume
    return ImageCategory.PROTON_DENSITY if is_pd_volume else ImageCategory.GRADIENT_ECHO


def _classify_spin_echo(protocol: MrProtocol, series: SeriesProperties) -> ImageCategory:
    if protocol.tr_ms is not None and protocol.tr_ms < _MIN_T2_TR_MS:
        return ImageCategory.OTHER_WEIGHTING
    if protocol.te_ms is not None:
        min_te_ms, max_te_ms = _T2_TE_RANGE_MS
        return ImageCategory.T2 if min_te_ms <= protocol.te_ms <= max_te_ms else ImageCategory.OTHER_WEIGHTING
    if T2_PATTERN.search(series.description):
        return ImageCategory.T2
    has_other_description = _T1_PATTERN.search(series.description) or PROTON_DENSITY_PATTERN.search(series.description)
    is_spin_echo = "SE" in protocol.scanning_sequence
    return (
        ImageCategory.UNKNOWN_SPIN_ECHO if is_spin_echo and not has_other_description else ImageCategory.OTHER_WEIGHTING
    )


def _has_inversion(protocol: MrProtocol) -> bool:
    return "IR" in protocol.scanning_sequence or protocol.inversion_ms is not None
