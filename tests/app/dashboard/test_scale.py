"""The resource usage of the dashboard pages, measured with deterministic counts instead of timings."""

import subprocess
import sys

from sqlalchemy import event

from prostate_cad.service.storage.map_files import save_maps
from tests.support.gateway import LocalGateway
from tests.support.large_database import LARGE_DB_SIZE, PAGE_PATHS, SMALL_DB_SIZE, populate_with_history, request_page
from tests.support.results import create_blank_t2, create_maps

STEPS_PER_CALLBACK = 100


def count_steps_by_page(directory, study_count):
    """Return the number of SQLite virtual machine steps for each page."""
    callback_calls, step_counts = [], {}
    with LocalGateway(directory) as gateway:
        populate_with_history(gateway.database, study_count)

        @event.listens_for(gateway.database.engine, "checkout")
        def install_progress_handler(connection, *_):
            connection.set_progress_handler(lambda: callback_calls.append(None), STEPS_PER_CALLBACK)

        for page_name, path in PAGE_PATHS.items():
            callback_calls.clear()
            request_page(gateway, path)
            step_counts[page_name] = STEPS_PER_CALLBACK * len(callback_calls)
    return step_counts


def test_page_query_cost_is_bounded_from_1_000_to_100_000_studies(tmp_path):
    small_db_step_counts, large_db_step_counts = (
        count_steps_by_page(tmp_path / str(study_count), study_count) for study_count in (SMALL_DB_SIZE, LARGE_DB_SIZE)
    )

    # The overview's count by status scans one index.
    assert LARGE_DB_SIZE < large_db_step_counts.pop("Overview") < 10 * LARGE_DB_SIZE
    assert {
        page_name: step_count
        for page_name, step_count in large_db_step_counts.items()
        if step_count > 2 * small_db_step_counts[page_name] + 1000
    } == {}


def test_viewer_imports_no_large_libraries(tmp_path):
    save_maps(create_maps(create_blank_t2()), tmp_path / "maps.npz")
    script = (
        "import sys, pathlib, app.application, app.dashboard.viewer as viewer\n"
        "viewer._load_renderer(pathlib.Path()).render_slice(10, 64, show_heatmap=True, show_zones=True)\n"
        "print(*sys.modules)"
    )

    script_output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)

    assert "skimage" in script_output.split()
    assert not {"SimpleITK", "highdicom", "onnxruntime", "numba"} & set(script_output.split())
