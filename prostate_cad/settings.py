"""Settings, which `load_settings` reads from `PROSTATE_CAD_*` environment variables."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    FilePath,
    NonNegativeInt,
    PlainValidator,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from prostate_cad.destinations import Destination, parse_destination
from prostate_cad.errors import UserError
from prostate_cad.limits import DEFAULT_LIMITS, GIB, Limits

ENV_PREFIX = "PROSTATE_CAD_"

# Each setting (key) requires another (value). An incomplete pair would silently disable TLS or signing.
_SETTING_DEPENDENCIES = {
    "tls_key": "tls_cert",
    "dicom_tls_key": "dicom_tls_cert",
    "dicom_tls_ca": "dicom_tls_cert",
    "delivery_key_file": "delivery_cert_file",
    "webhook_url": "webhook_secret",
}


def _split_comma_list(value: object) -> object:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


_COMMA_SEPARATED = BeforeValidator(_split_comma_list)
Port = Annotated[int, Field(ge=0, le=65535)]
Seconds = Annotated[float, Field(ge=0, le=10**7)]
PositiveSeconds = Annotated[Seconds, Field(gt=0)]
Days = Annotated[float, Field(ge=0, le=36_500)]
AeTitle = Annotated[str, Field(pattern=r"^[!-\[\]-~][ -\[\]-~]{0,15}$")]


class Settings(BaseSettings):
    """The service configuration, documented in docs/settings.md."""

    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True, allow_inf_nan=False)

    data_dir: Path = Path("prostate-cad-data")
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    model_dir: Path | None = None
    site_rules: FilePath | None = None
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = "INFO"

    host: str = "127.0.0.1"
    http_port: Port = 8000
    dicom_port: Port = 11112
    ae_title: AeTitle = "PROSTATE_CAD"
    allowed_callers: Annotated[tuple[str, ...], NoDecode, _COMMA_SEPARATED] = ()
    admin_token: SecretStr | None = None
    idle_seconds: PositiveSeconds = 60

    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None
    dicom_tls_cert: FilePath | None = None
    dicom_tls_key: FilePath | None = None
    dicom_tls_ca: FilePath | None = None

    quiet_seconds: Seconds = 20
    max_attempts: PositiveInt = 3
    retry_seconds: Seconds = 5
    lease_seconds: PositiveSeconds = 15
    job_timeout_seconds: PositiveSeconds = 600
    drain_seconds: Seconds = 30

    destinations: Annotated[
        tuple[Annotated[Destination, PlainValidator(parse_destination)], ...], NoDecode, _COMMA_SEPARATED
    ] = ()
    settle_seconds: Seconds = 600
    webhook_url: Annotated[str | None, Field(pattern=r"^https?://\S+$", repr=False)] = None
    webhook_secret: SecretStr | None = None
    delivery_retry_seconds: Seconds = 5
    delivery_attempts: PositiveInt = 300
    delivery_timeout_seconds: PositiveSeconds = 30
    delivery_ca_file: FilePath | None = None
    delivery_cert_file: FilePath | None = None
    delivery_key_file: FilePath | None = None

    min_free_bytes: NonNegativeInt = GIB
    keep_images_days: Days | None = None
    keep_results_days: Days | None = None

    max_instance_bytes: PositiveInt = DEFAULT_LIMITS.max_instance_bytes
    max_upload_bytes: PositiveInt = DEFAULT_LIMITS.max_upload_bytes
    max_study_instances: PositiveInt = DEFAULT_LIMITS.max_study_instances
    max_series_voxels: PositiveInt = DEFAULT_LIMITS.max_series_voxels
    max_associations: PositiveInt = 64

    @property
    def limits(self) -> Limits:
        return Limits(
            max_instance_bytes=self.max_instance_bytes,
            max_upload_bytes=self.max_upload_bytes,
            max_study_instances=self.max_study_instances,
            max_series_voxels=self.max_series_voxels,
        )

    @field_validator("broker_url")
    @classmethod
    def _validate_broker_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not url.get_secret_value().startswith(("redis://", "rediss://")):
            raise ValueError("The value must be a redis:// or rediss:// URL")
        return url

    @field_validator("destinations")
    @classmethod
    def _reject_duplicates(cls, destinations: tuple[Destination, ...]) -> tuple[Destination, ...]:
        if len({destination.address for destination in destinations}) < len(destinations):
            raise ValueError(f"A destination is listed twice: {[destination.address for destination in destinations]}")
        return destinations

    @model_validator(mode="after")
    def _validate_dependencies(self) -> Self:
        for name, required_name in _SETTING_DEPENDENCIES.items():
            if getattr(self, name) is not None and getattr(self, required_name) is None:
                raise ValueError(f"{get_env_name(name)} requires {get_env_name(required_name)}")
        return self


def get_env_name(setting_name: str) -> str:
    return ENV_PREFIX + setting_name.upper()


def load_settings(**flags: Any) -> Settings:
    """Load the settings from the environment, overridden by the `flags` that are not None."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        # The message omits the values, since some are secrets.
        raise UserError(" ".join(_format_validation_error(details) for details in error.errors())) from None


def _format_validation_error(error: ErrorDetails) -> str:
    message = error["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{get_env_name(str(error['loc'][0]))}: {message}." if error["loc"] else f"{message}."
