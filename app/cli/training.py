from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from app.cli.options import SegmentationMethod


class RecipeName(StrEnum):
    DEFAULT = "default"
    LITJENS = "litjens"
    VISWANATH = "viswanath"


DatasetArgument = Annotated[
    Path, typer.Argument(metavar="data", exists=True, file_okay=False, help="Directory of labelled cases.")
]
RecipeOption = Annotated[RecipeName, typer.Option(help="Detector recipe.")]
CacheOption = Annotated[
    Path,
    typer.Option(
        "--cache",
        file_okay=False,
        envvar="PROSTATE_CAD_CACHE_DIR",
        help="Cache of segmentations, features and checkpoints, used to resume a run.",
    ),
]
FoldsOption = Annotated[int, typer.Option("--folds", min=2, help="Number of patient-level cross-validation folds.")]
_DEFAULT_CACHE_DIR = Path("prostate-cad-cache")
_DEFAULT_REPORT_DIR = Path("prostate-cad-report")


def train_model(
    dataset_directory: DatasetArgument,
    output_directory: Annotated[Path, typer.Option("--out", file_okay=False, help="Output directory for the bundle.")],
    recipe: RecipeOption = RecipeName.DEFAULT,
    gland_methods: Annotated[
        list[SegmentationMethod] | None,
        typer.Option(
            "--gland", help="Also train this segmenter on the cases' zone masks, instead of using the default."
        ),
    ] = None,
    model_name: Annotated[str, typer.Option("--name", help="Model name shown in results.")] = "site",
    should_write_report: Annotated[
        bool, typer.Option("--report/--no-report", help="Cross-validate and write report.html.")
    ] = True,
    fold_count: FoldsOption = 5,
    cache_directory: CacheOption = _DEFAULT_CACHE_DIR,
) -> None:
    """Train a model bundle on labelled cases."""
    from app.cli.progress import show_task_progress
    from prostate_cad.training.cases import find_cases
    from prostate_cad.training.evaluation.detectors import evaluate_recipe
    from prostate_cad.training.feature_store import FeatureStore
    from prostate_cad.training.recipes import get_training_config
    from prostate_cad.training.segmenters import prepare_segmenters
    from prostate_cad.training.train import format_exclusions, train_bundle

    config, cases = get_training_config(recipe), find_cases(dataset_directory)
    with show_task_progress() as update_progress:
        segmenter_directory = prepare_segmenters(
            gland_methods or (), cases, dataset_directory, cache_directory, update_progress
        )
        feature_store = FeatureStore(
            config, cases, dataset_directory, segmenter_directory, cache_directory, update_progress
        )
        train_bundle(feature_store, output_directory, model_name, gland_methods or ())
        summary = evaluate_recipe(feature_store, fold_count, output_directory) if should_write_report else ""
    typer.echo(format_exclusions(feature_store), err=True, nl=False)
    typer.echo(f"{summary}The bundle is in {output_directory}. To serve it, set PROSTATE_CAD_MODEL_DIR to that path.")


def evaluate_model(
    dataset_directory: DatasetArgument,
    output_directory: Annotated[
        Path, typer.Option("--out", file_okay=False, help="Output directory for the report.")
    ] = _DEFAULT_REPORT_DIR,
    recipe: RecipeOption = RecipeName.DEFAULT,
    model_dir: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="Evaluate this bundle instead of a recipe, on patients outside its training set.",
        ),
    ] = None,
    should_run_experiments: Annotated[
        bool, typer.Option("--paper/--no-paper", help="Run the experiments of the recipe's paper.")
    ] = False,
    gland_method: Annotated[
        SegmentationMethod | None, typer.Option("--gland", help="Evaluate this segmenter instead of a detector.")
    ] = None,
    fold_count: FoldsOption = 5,
    cache_directory: CacheOption = _DEFAULT_CACHE_DIR,
) -> None:
    """Cross-validate a recipe by patient, or evaluate a bundle, and write an HTML report."""
    from importlib import import_module

    from app.cli.progress import show_task_progress
    from prostate_cad.detection.model.bundle import get_default_bundle_directory
    from prostate_cad.training.cases import find_cases
    from prostate_cad.training.evaluation.detectors import evaluate_bundle, evaluate_recipe
    from prostate_cad.training.feature_store import FeatureStore
    from prostate_cad.training.recipes import get_training_config

    if should_run_experiments and (recipe is RecipeName.DEFAULT or model_dir or gland_method):
        raise typer.BadParameter("--paper requires --recipe litjens or viswanath and excludes --model-dir and --gland.")
    if model_dir and recipe is not RecipeName.DEFAULT:
        raise typer.BadParameter(f"--model-dir excludes --recipe (got {recipe}): a bundle specifies its recipe.")
    cases, summary = find_cases(dataset_directory), ""
    output_directory.mkdir(parents=True, exist_ok=True)
    with show_task_progress() as update_progress:
        config, segmenter_directory = get_training_config(recipe), get_default_bundle_directory()
        feature_store = FeatureStore(
            config, cases, dataset_directory, segmenter_directory, cache_directory, update_progress
        )
        if gland_method:
            from prostate_cad.training.evaluation.segmentation import evaluate_segmenter

            summary = evaluate_segmenter(
                gland_method, model_dir or get_default_bundle_directory(), cases, update_progress, output_directory
            )
        elif model_dir:
            summary = evaluate_bundle(feature_store, model_dir, output_directory)
        elif should_run_experiments:
            import_module(f"prostate_cad.training.experiments.{recipe}").run_experiments(
                feature_store, output_directory
            )
        else:
            summary = evaluate_recipe(feature_store, fold_count, output_directory)
    typer.echo(f"{summary}The report is in {output_directory}.")
