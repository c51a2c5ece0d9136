"""The result document: one version of a study's findings."""

from pydantic import AwareDatetime, BaseModel, ConfigDict, computed_field

from prostate_cad import NOTICE
from prostate_cad.errors import UserError
from prostate_cad.imaging.scan import Role
from prostate_cad.results.findings import Candidate, Gland

MAX_PSA_NG_ML = 10_000


class Model(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    version: str
    recipe: str
    prevalence: float
    """Fraction of training patients with significant cancer; likelihoods are calibrated to it."""


class Result(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    study_instance_uid: str | None
    """Null for a case directory."""
    version: int
    created_at: AwareDatetime
    model: Model
    series: dict[Role, str]
    """Series used for each role; the first series if a role spans several."""
    likelihood: float
    """Likelihood that the study contains significant cancer, from 0 to 1. It is not a PI-RADS score."""
    gland: Gland
    psa_ng_ml: float | None = None
    candidates: tuple[Candidate, ...]
    """In descending order of likelihood."""
    warnings: tuple[str, ...]
    methods: dict[str, str]
    """Methods selected for this study."""
    notice: str = NOTICE

    @computed_field  # type: ignore[prop-decorator]
    @property
    def psa_density(self) -> float | None:
        """PSA divided by gland volume, in ng/mL per mL."""
        return None if self.psa_ng_ml is None else round(self.psa_ng_ml / self.gland.volume_ml, 3)


def validate_psa(psa_ng_ml: float) -> None:
    if not 0 <= psa_ng_ml <= MAX_PSA_NG_ML:
        raise UserError(f"The PSA must be from 0 to {MAX_PSA_NG_ML} ng/mL, got {psa_ng_ml}.")
