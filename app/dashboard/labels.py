"""Display labels for the service layer's identifiers and for DICOM person names."""

import re

from prostate_cad.imaging.scan import Role

_LABELS: dict[str, str] = {
    Role.DWI: "Diffusion",
    Role.HIGH_B: "High b",
    Role.PROTON_DENSITY: "Proton density",
    "objects": "DICOM objects",
}
_ACRONYM_PATTERN = re.compile(r"\b(adc|dce|psa|t2)\b", re.IGNORECASE)


def format_label(name: str) -> str:
    label = _LABELS.get(name) or name.replace("_", " ").capitalize()
    return _ACRONYM_PATTERN.sub(lambda match: match[0].upper(), label)


def format_person_name(dicom_name: str) -> str:
    """Format `Family^Given^Middle` as `Family, Given Middle` in each component group."""
    return "=".join(filter(None, map(_format_component_group, dicom_name.split("="))))


def _format_component_group(component_group: str) -> str:
    family_name, *other_components = (component.strip() for component in component_group.split("^"))
    return ", ".join(filter(None, [family_name, " ".join(filter(None, other_components))]))
