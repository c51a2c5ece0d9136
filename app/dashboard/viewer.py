"""Routes for the viewer's images, rendered by the same code as the secondary captures."""

import asyncio
from base64 import b64encode
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache
from io import BytesIO
from pathlib import Path
from typing import Annotated, TypeVar

from fastapi import APIRouter, Depends, Response
from PIL import Image

from app.api.auth import Reader
from app.context import AppContextDep
from prostate_cad.imaging.scan import Role
from prostate_cad.rendering import style
from prostate_cad.rendering.sectors import render_sector_diagram
from prostate_cad.rendering.slices import SliceRenderer
from prostate_cad.results.document import Result
from prostate_cad.service.db.pagination import ResponseModel
from prostate_cad.service.db.tables import ResultVersion
from prostate_cad.service.errors import NotFoundError
from prostate_cad.service.queries import results
from prostate_cad.service.storage.result_files import ResultFiles

router = APIRouter(prefix="/studies/{study_instance_uid}/versions/{version}")

IMAGE_SIZE_PX = 512
RENDERER_CACHE_SIZE = 2

ReturnT = TypeVar("ReturnT")
# A single thread bounds memory use and leaves the shared thread pool to other requests.
_render_executor = ThreadPoolExecutor(1, "render")


class SliceStackInfo(ResponseModel):
    roles: list[Role]
    ranks_by_slice: list[list[int]]
    """The ranks of the candidates that intersect each slice, from inferior to superior."""
    mid_gland: int  # The number of the middle gland slice.


@dataclass(frozen=True)
class Legend:
    colours: dict[str, style.Colour]
    heatmap_threshold: float
    colour_bar_url: str


def _find_version(principal: Reader, study_instance_uid: str, version: int) -> ResultVersion:
    with principal.audit_read("view_images", study_instance_uid) as session:
        return results.find_result(session, study_instance_uid, version)


VersionDep = Annotated[ResultVersion, Depends(_find_version)]


@router.get("/slices")
async def get_slice_stack_info(result_version: VersionDep, context: AppContextDep) -> SliceStackInfo:
    def build_info(renderer: SliceRenderer) -> SliceStackInfo:
        return SliceStackInfo(
            roles=renderer.roles,
            ranks_by_slice=[renderer.get_ranks(index + 1) for index in range(renderer.slice_count)],
            mid_gland=renderer.gland_slice_numbers[len(renderer.gland_slice_numbers) // 2],
        )

    return await _submit_render(context.database.data_dir / result_version.directory, build_info)


@router.get("/slices/{number}/{role}")
async def render_slice(
    result_version: VersionDep,
    context: AppContextDep,
    number: int,
    role: Role,
    zones: bool = False,
    candidates: bool = False,
    heat: bool = False,
) -> Response:
    def render_jpeg(renderer: SliceRenderer) -> Response:
        if role not in renderer.roles or not 1 <= number <= renderer.slice_count:
            raise NotFoundError(f"The result has no {role} image for slice {number}.")
        image = renderer.render_slice(
            number, IMAGE_SIZE_PX, role, show_zones=zones, show_candidates=candidates, show_heatmap=heat
        )
        # Disable chroma subsampling so that thin contours keep their colour.
        return Response(_encode_image(image, "JPEG", quality=92, subsampling=0), media_type="image/jpeg")

    return await _submit_render(context.database.data_dir / result_version.directory, render_jpeg)


@router.get("/sectors")
def render_sectors(result_version: VersionDep) -> Response:
    diagram = render_sector_diagram(Result.model_validate_json(result_version.document).candidates)
    return Response(_encode_image(diagram, "PNG"), media_type="image/png")


@cache
def build_legend() -> Legend:
    colour_bar_base64 = b64encode(_encode_image(style.render_colour_bar(64, 1), "PNG")).decode()
    return Legend(
        {"gland": style.GLAND_COLOUR, "transition": style.TZ_COLOUR, "candidate": style.CANDIDATE_COLOUR},
        style.HEATMAP_THRESHOLD,
        f"data:image/png;base64,{colour_bar_base64}",
    )


async def _submit_render(directory: Path, render_output: Callable[[SliceRenderer], ReturnT]) -> ReturnT:
    return await asyncio.wrap_future(_render_executor.submit(lambda: render_output(_load_renderer(directory))))


@lru_cache(RENDERER_CACHE_SIZE)
def _load_renderer(directory: Path) -> SliceRenderer:
    """Load a renderer. Caching is safe: a version's `directory` is immutable and never reused."""
    try:
        return SliceRenderer(ResultFiles(directory).read_maps())
    except FileNotFoundError:
        raise NotFoundError("The result's images are missing from the data directory.") from None


def _encode_image(image: Image.Image, file_format: str, **options: int) -> bytes:
    buffer = BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()
