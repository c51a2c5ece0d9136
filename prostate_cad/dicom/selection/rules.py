"""Site rules for series selection, from a TOML file. Patterns are searched in SeriesDescription."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from prostate_cad.errors import UserError
from prostate_cad.imaging.scan import Role

Pattern = Annotated[re.Pattern[str], AfterValidator(lambda pattern: re.compile(pattern.pattern, re.IGNORECASE))]


class SiteRules(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    ignore: tuple[Pattern, ...] = ()
    """Series to exclude."""
    repeated: Literal["latest", "earliest"] = "latest"
    """The tie-break between equivalent series. A scan is usually repeated because the first was poor."""
    series: dict[Role, Pattern] = {}
    """Role assignments that override the acquisition parameters."""
    b_values: dict[Pattern, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = {}
    """The b-values of single-volume series that have none in their headers."""

    def is_ignored(self, description: str) -> bool:
        return any(pattern.search(description) for pattern in self.ignore)

    def find_b_value(self, description: str) -> float | None:
        return next((b_value for pattern, b_value in self.b_values.items() if pattern.search(description)), None)


DEFAULT_RULES = SiteRules()


def load_rules(path: Path) -> SiteRules:
    try:
        return SiteRules.model_validate(tomllib.loads(path.read_text("utf-8-sig", "replace")))
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise UserError(f"The site rules in {path} cannot be read: {error}") from error
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        raise UserError(f"The site rules in {path} are invalid at {location}: {first_error['msg']}.") from error
