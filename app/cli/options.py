"""Arguments and options shared by several commands."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class SegmentationMethod(StrEnum):
    NETWORK = "network"
    ATLAS = "atlas"
    MANTRA = "mantra"


StudyArgument = Annotated[
    Path, typer.Argument(metavar="study", exists=True, help="DICOM directory, zip archive or case directory.")
]
LocalModelDirOption = Annotated[
    Path | None,
    typer.Option(envvar="PROSTATE_CAD_MODEL_DIR", help="Model bundle to use instead of the default bundle."),
]

# Each option overrides its PROSTATE_CAD_* environment variable.
DataDirOption = Annotated[Path | None, typer.Option(help="Data directory.  [default: prostate-cad-data]")]
DatabaseUrlOption = Annotated[
    str | None, typer.Option(help="Postgres URL. The default is SQLite in the data directory.")
]
BrokerUrlOption = Annotated[str | None, typer.Option(help="Redis URL, such as redis://host:port/0.")]
ModelDirOption = Annotated[Path | None, typer.Option(help="Model bundle to use instead of the default bundle.")]
