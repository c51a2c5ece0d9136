"""Text formatting of a result, shared by the plain-text report, the rendered pages and the SR."""

from prostate_cad.results.document import Result
from prostate_cad.results.findings import Candidate

NO_CANDIDATES_TEXT = "No candidate was found. This does not rule out cancer."
LIKELIHOOD_NOTE = "Likelihoods are of clinically significant cancer. They are not PI-RADS scores."

_LEVEL_LABELS = {"base": "base", "mid": "mid-gland", "apex": "apex"}
_REGION_LABELS = {
    "PZa": "anterior peripheral zone",
    "PZpl": "posterolateral peripheral zone",
    "PZpm": "posteromedial peripheral zone",
    "TZa": "anterior transition zone",
    "TZp": "posterior transition zone",
    "CZ": "central zone",
    "AS": "anterior fibromuscular stroma",
}


def format_report(result: Result) -> str:
    """Return the plain-text report, without patient identifiers or line wrapping."""
    paragraphs = [
        [f"PROSTATE MRI, COMPUTER-AIDED DETECTION ({format_version(result)})"],
        format_gland_lines(result),
        [format_conclusion(result), *map(_format_candidate_line, result.candidates)],
        format_warning_lines(result),
        [LIKELIHOOD_NOTE, format_model_line(result), result.notice],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"


def format_version(result: Result) -> str:
    """Format the version. The text is "any earlier" because an earlier version may not have been delivered."""
    version = f"version {result.version}"
    return version if result.version == 1 else f"{version}, replaces any earlier"


def format_percent(likelihood: float) -> str:
    """Format `likelihood` as a percentage, avoiding 0% and 100%, which would imply certainty."""
    percent = round(100 * likelihood)
    return {0: "<1%", 100: ">99%"}.get(percent, f"{percent}%")


def format_location(candidate: Candidate) -> str:
    return candidate.sector + (" (midline)" if candidate.side == "midline" else "")


def format_conclusion(result: Result) -> str:
    candidate_count = len(result.candidates)
    count_text = {0: NO_CANDIDATES_TEXT, 1: "1 candidate."}.get(candidate_count, f"{candidate_count} candidates.")
    return f"Likelihood for the study: {format_percent(result.likelihood)}. {count_text}"


def format_gland_lines(result: Result) -> list[str]:
    gland = result.gland
    lines = [
        f"Gland: {gland.volume_ml:.1f} mL, {gland.width_mm:.0f} x {gland.depth_mm:.0f} x "
        f"{gland.length_mm:.0f} mm (width, depth, length).",
        f"Peripheral zone: {gland.peripheral_zone_ml:.1f} mL. Transition zone: {gland.transition_zone_ml:.1f} mL.",
    ]
    if result.psa_ng_ml is not None:
        lines.append(f"PSA: {result.psa_ng_ml:g} ng/mL. PSA density: {result.psa_density} ng/mL/mL.")
    return lines


def format_warning_lines(result: Result) -> list[str]:
    return [f"Warning: {warning}" for warning in result.warnings]


def format_model_name(result: Result) -> str:
    return f"prostate-cad {result.model.name}"


def format_model_line(result: Result) -> str:
    return f"Model: {format_model_name(result)}, version {result.model.version}."


def _format_candidate_line(candidate: Candidate) -> str:
    _, level, region = candidate.sector.split()
    measurements = [f"long axis {candidate.long_axis_mm:.0f} mm", f"volume {candidate.volume_ml:.2f} mL"]
    if candidate.adc_mean is not None:
        measurements.append(f"mean ADC {candidate.adc_mean:.0f} x 10^-6 mm2/s")
    if candidate.ktrans_per_min is not None:
        measurements.append(f"Ktrans {candidate.ktrans_per_min:.2f}/min")
    return (
        f"{candidate.rank}. {candidate.side.capitalize()} {_REGION_LABELS[region]}, {_LEVEL_LABELS[level]} "
        f"(sector {candidate.sector}), T2 slice {candidate.slice} from the feet: "
        f"likelihood {format_percent(candidate.likelihood)}, {', '.join(measurements)}."
    )
