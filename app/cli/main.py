"""The CLI entry point. Commands import their libraries lazily, so that `--help` is fast."""

import gc
import os
import signal
import sys
from collections.abc import Callable

import typer

from app.cli import detect, doctor, histology, kinetics, segment, serve, status, token, training, worker
from prostate_cad import NOTICE
from prostate_cad.errors import UserError

_COMMANDS: dict[str, Callable[..., None]] = {
    "serve": serve.start_gateway,
    "worker": worker.start_worker,
    "status": status.show_status,
    "doctor": doctor.check_installation,
    "detect": detect.run_detection,
    "segment": segment.segment_gland,
    "kinetics": kinetics.write_kinetic_maps,
    "train": training.train_model,
    "evaluate": training.evaluate_model,
    "histology": histology.map_histology_section,
}
_SHORT_LIVED_COMMANDS = (["detect"], ["segment"], ["kinetics"])

cli = typer.Typer(
    help=f"Computer-aided detection of prostate cancer in MRI. {NOTICE}",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command_name, command_function in _COMMANDS.items():
    cli.command(command_name)(command_function)
cli.add_typer(token.token_cli, name="token")


def main() -> None:
    # The matrices are small, and idle BLAS threads busy-wait on cores that other workers need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if sys.argv[1:2] in _SHORT_LIVED_COMMANDS:
        gc.disable()  # Garbage collection would take a sixth of these commands' run time.
    # Treat SIGTERM as Ctrl-C, so that commands delete extracted images and `serve` drains.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        cli()
    except UserError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        gc.freeze()  # Skip the garbage collection at interpreter exit.
        gc.enable()
