from app.cli.options import BrokerUrlOption, DatabaseUrlOption, DataDirOption, ModelDirOption


def start_worker(
    data_dir: DataDirOption = None,
    database_url: DatabaseUrlOption = None,
    broker_url: BrokerUrlOption = None,
    model_dir: ModelDirOption = None,
) -> None:
    """Run a Celery worker that processes one job at a time. Start more to scale out."""
    from app.logging_config import configure_logging
    from prostate_cad.settings import load_settings
    from worker.celery_app import run_worker

    settings = load_settings(data_dir=data_dir, database_url=database_url, broker_url=broker_url, model_dir=model_dir)
    configure_logging(settings)
    run_worker(settings)
