import threading
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.options import BrokerUrlOption, DatabaseUrlOption, DataDirOption, ModelDirOption

if TYPE_CHECKING:
    from app.lifecycle import StartupInfo


def start_gateway(
    data_dir: DataDirOption = None,
    host: Annotated[str | None, typer.Option(help="Bind address.  [default: 127.0.0.1]")] = None,
    http_port: Annotated[int | None, typer.Option(help="[default: 8000]")] = None,
    dicom_port: Annotated[int | None, typer.Option(help="[default: 11112]")] = None,
    ae_title: Annotated[str | None, typer.Option(help="[default: PROSTATE_CAD]")] = None,
    allowed_callers: Annotated[
        str | None, typer.Option(help="Comma-separated AE@address or AE@network entries.")
    ] = None,
    quiet_seconds: Annotated[
        float | None, typer.Option(help="Delay between the last image and the analysis.  [default: 20]")
    ] = None,
    destinations: Annotated[
        str | None, typer.Option(help="Comma-separated dicom://AE@host:port or DICOMweb URLs.")
    ] = None,
    admin_token: Annotated[
        str | None, typer.Option(help="Prefer PROSTATE_CAD_ADMIN_TOKEN: command lines are visible to other users.")
    ] = None,
    database_url: DatabaseUrlOption = None,
    broker_url: BrokerUrlOption = None,
    model_dir: ModelDirOption = None,
    should_run_demo: Annotated[
        bool, typer.Option("--demo", help="Send a synthetic study to this gateway after startup.")
    ] = False,
) -> None:
    """Receive studies and serve results. Also run jobs, unless a broker is configured."""
    from app import lifecycle
    from app.logging_config import configure_logging
    from prostate_cad.settings import load_settings

    settings = load_settings(
        data_dir=data_dir,
        host=host,
        http_port=http_port,
        dicom_port=dicom_port,
        ae_title=ae_title,
        allowed_callers=allowed_callers,
        quiet_seconds=quiet_seconds,
        destinations=destinations,
        admin_token=admin_token,
        database_url=database_url,
        broker_url=broker_url,
        model_dir=model_dir,
    )
    configure_logging(settings)

    def handle_start(startup_info: "StartupInfo") -> None:
        _print_startup_info(startup_info)
        if should_run_demo:
            from app.demo import run_demo

            threading.Thread(target=run_demo, args=[startup_info], daemon=True).start()

    lifecycle.run_gateway(settings, handle_start)


def _print_startup_info(startup_info: "StartupInfo") -> None:
    settings = startup_info.context.settings
    lines = [
        f"HTTP   {startup_info.url}",
        f"DICOM  {settings.ae_title}@{settings.host}:{startup_info.dicom_port}",
        f"Data   {startup_info.context.database.data_dir}",
    ]
    if startup_info.new_admin_token:
        lines.append(f"Admin token, shown only this once: {startup_info.new_admin_token}")
    typer.echo("\n".join(lines))
