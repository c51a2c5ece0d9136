import typer

from app.cli.options import BrokerUrlOption, DatabaseUrlOption, DataDirOption, ModelDirOption


def check_installation(
    data_dir: DataDirOption = None,
    database_url: DatabaseUrlOption = None,
    broker_url: BrokerUrlOption = None,
    model_dir: ModelDirOption = None,
) -> None:
    """Check the settings, database, broker, disk, model and destinations. Exit 1 on failure."""
    from app.monitoring.diagnostics import run_diagnostics
    from prostate_cad.settings import load_settings

    settings = load_settings(data_dir=data_dir, database_url=database_url, broker_url=broker_url, model_dir=model_dir)
    is_healthy = True
    for check in run_diagnostics(settings):
        status_label = typer.style("ok    ", "green") if check.passed else typer.style("FAILED", "red")
        typer.echo(f"{status_label}  {check.name:8}  {check.detail}")
        is_healthy &= check.passed
    raise typer.Exit(0 if is_healthy else 1)
