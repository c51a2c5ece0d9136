"""Progress output. It goes to stderr, because stdout is reserved for results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID

from prostate_cad.timing import StageTimer


@contextmanager
def show_stage_progress() -> Iterator[StageTimer]:
    """Show a spinner with the current stage, or one line per stage if stderr is not a terminal."""
    console = Console(stderr=True, highlight=False)
    with console.status("Starting") as status:
        yield StageTimer(status.update if console.is_terminal else console.print)


@contextmanager
def show_task_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Show one progress bar per task, or one line per 10% if stderr is not a terminal."""
    console = Console(stderr=True, highlight=False)
    task_ids: dict[str, TaskID] = {}
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:

        def update_progress(task_name: str, completed_count: int, total_count: int) -> None:
            if task_name not in task_ids:
                task_ids[task_name] = progress.add_task(task_name)
            progress.update(task_ids[task_name], completed=completed_count, total=total_count)
            if not console.is_terminal and (
                completed_count == total_count or completed_count % max(total_count // 10, 1) == 0
            ):
                console.print(f"{task_name}: {completed_count} of {total_count}", markup=False)

        yield update_progress
