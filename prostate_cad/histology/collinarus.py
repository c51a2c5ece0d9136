"""COLLINARUS (Viswanath 2009, section 2.5): affine, then multiscale B-spline COFEMI registration.

Both images are 2-D and share one canvas of `PIXEL_MM` pixels. Positions are in canvas pixels.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, optimize
from scipy.interpolate import BSpline

from prostate_cad.histology.cofemi import CombinedMutualInformation, build_cofemi_metric, interpolate_bilinear
from prostate_cad.imaging.volume import Array

PIXEL_MM = 0.5
INITIAL_ANGLES_DEG = (0, -15, 15, -30, 30)
AFFINE_BLUR_MM = 1.0
LEVELS_MM = ((32.0, 1.0), (20.0, 1.0), (12.0, 0.5), (8.0, 0.25))
"""Knot spacing of each B-spline mesh, and Gaussian sigma of the images at that level."""
INITIALIZATION_COUNTS = (5, 5, 5, 1)
"""Number of best fits refined per level. The affine fit of a round gland leaves the rotation ambiguous."""
MASK_WEIGHT = 5.0
BENDING_WEIGHT = 10.0
_MAX_ITERATIONS = 40

MetricFactory = Callable[[Array, Array, Array, Array, Array], CombinedMutualInformation]


@dataclass(frozen=True, eq=False)
class MaskedImage:
    image: Array
    tissue_mask: Array
    """True inside the gland. The image is ignored elsewhere."""

    def blur_image(self, blur_mm: float) -> Array:
        """Blur the tissue, extrapolated beyond the mask so that its edge creates no gradient."""
        sigma = blur_mm / PIXEL_MM
        nearest_indices = ndimage.distance_transform_edt(~self.tissue_mask, return_distances=False, return_indices=True)
        return np.asarray(ndimage.gaussian_filter(self.image[tuple(nearest_indices)].astype(float), sigma))

    def blur_mask(self) -> Array:
        return np.asarray(ndimage.gaussian_filter(self.tissue_mask.astype(float), 2.0 / PIXEL_MM))


@dataclass(frozen=True, eq=False)
class Warp:
    sources_yx: Array
    """Position in the moving image of each fixed-image pixel."""
    information_nats: float

    def warp_image(self, moving: Array) -> Array:
        sources_yx = np.moveaxis(self.sources_yx, -1, 0)
        return np.asarray(ndimage.map_coordinates(moving.astype(np.float32), sources_yx, order=1))

    @property
    def jacobian_determinants(self) -> Array:
        """Jacobian determinant of each pixel; negative where the warp folds."""
        return np.asarray(np.linalg.det(np.stack([np.gradient(self.sources_yx, axis=axis) for axis in (0, 1)], -1)))


def _fit_affine_warps(fixed: MaskedImage, moving: MaskedImage, build_metric: MetricFactory) -> list[tuple[Warp, float]]:
    """Step 1: fit one affine warp per initial rotation about the tissue centroid."""
    offsets = np.moveaxis(np.indices(fixed.tissue_mask.shape), 0, -1) - _compute_centroid(fixed)
    radius_px = offsets[fixed.tissue_mask].std()
    basis = np.concatenate([np.ones((*fixed.tissue_mask.shape, 1)), offsets / radius_px], axis=-1)
    # Penalize deviation from the initial rotation and shape, but not translation.
    penalty = np.diag([0.0, 1.0, 1.0]) / radius_px**2
    fits = []
    for angle in np.radians(INITIAL_ANGLES_DEG):
        rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        initial_yx = offsets @ rotation + _compute_centroid(moving)
        fits.append(_refine_warp(fixed, moving, build_metric, AFFINE_BLUR_MM, initial_yx, basis, penalty))
    return fits


def register_collinarus(
    fixed: MaskedImage, moving: MaskedImage, build_metric: MetricFactory = build_cofemi_metric
) -> Warp:
    """Run steps 1 and 2. Each mesh adds its displacement to that of the coarser meshes."""
    fits = _fit_affine_warps(fixed, moving, build_metric)
    for (knot_spacing_mm, blur_mm), fit_count in zip(LEVELS_MM, INITIALIZATION_COUNTS, strict=True):
        basis, bending_matrix = _build_mesh(fixed.tissue_mask.shape, knot_spacing_mm / PIXEL_MM)
        fits = [
            _refine_warp(fixed, moving, build_metric, blur_mm, warp.sources_yx, basis, BENDING_WEIGHT * bending_matrix)
            for warp, _ in sorted(fits, key=lambda fit: fit[1])[:fit_count]
        ]
    return fits[0][0]


def _compute_centroid(image: MaskedImage) -> Array:
    return np.asarray(np.argwhere(image.tissue_mask).mean(axis=0))


def _build_mesh(shape: tuple[int, ...], spacing_px: float) -> tuple[Array, Array]:
    """Return a cubic B-spline basis (y, x, control point) and its bending energy matrix."""
    derivatives = []
    for size in shape:
        span_count = int(np.ceil(size / spacing_px))
        knots = np.arange(-3, span_count + 4) * spacing_px - (span_count * spacing_px - size + 1) / 2
        splines = BSpline(knots, np.eye(span_count + 3), 3)
        derivatives.append([splines(np.arange(size), order) for order in range(3)])
    gram_y, gram_x = (
        [matrix.T @ matrix / len(matrix) for matrix in axis_derivatives] for axis_derivatives in derivatives
    )
    bending_matrix = np.kron(gram_y[2], gram_x[0]) + 2 * np.kron(gram_y[1], gram_x[1]) + np.kron(gram_y[0], gram_x[2])
    basis = np.einsum("yi,xj->yxij", derivatives[0][0], derivatives[1][0])
    return basis.reshape(*shape, -1), bending_matrix / PIXEL_MM**2


def _refine_warp(
    fixed: MaskedImage,
    moving: MaskedImage,
    build_metric: MetricFactory,
    blur_mm: float,
    start_yx: Array,
    basis: Array,
    penalty: Array,
) -> tuple[Warp, float]:
    """Optimize the coefficients of `basis` added to `start_yx`; return the warp and its cost.

    The cost includes a mask mismatch term, because tissue near the capsule has little texture.
    """
    fixed_mask, moving_mask = fixed.blur_mask(), moving.blur_mask()[None]
    stride_mask = np.zeros(fixed.tissue_mask.shape, bool)
    stride = 2 if blur_mm >= 2 * PIXEL_MM else 1
    stride_mask[::stride, ::stride] = True
    sample_mask = stride_mask & (fixed_mask > 0.05)
    is_tissue, fixed_mask_values = fixed.tissue_mask[sample_mask], fixed_mask[sample_mask]
    design_matrix, sample_start_yx = basis[sample_mask], start_yx[sample_mask]
    metric = build_metric(
        fixed.blur_image(blur_mm),
        sample_mask & fixed.tissue_mask,
        moving.blur_image(blur_mm),
        moving.tissue_mask,
        sample_start_yx[is_tissue],
    )
    # With this scale, a unit step in any parameter displaces the tissue by about one pixel RMS.
    scale = 1 / np.sqrt((design_matrix**2).mean())

    def compute_cost(parameters: Array) -> tuple[float, Array]:
        coefficients = scale * parameters.reshape(-1, 2)
        points = sample_start_yx + design_matrix @ coefficients
        information_nats, information_gradient = metric.evaluate(points[is_tissue])
        (moving_mask_values,), (mask_gradients,) = interpolate_bilinear(moving_mask, points)
        gradient = 2 * MASK_WEIGHT * (moving_mask_values - fixed_mask_values)[:, None] * mask_gradients / len(points)
        gradient[is_tissue] -= information_gradient
        penalty_term = penalty @ coefficients
        total_cost = (
            MASK_WEIGHT * np.mean((moving_mask_values - fixed_mask_values) ** 2)
            - information_nats
            + (coefficients * penalty_term).sum()
        )
        return total_cost, scale * (design_matrix.T @ gradient + 2 * penalty_term).ravel()

    solution = optimize.minimize(
        compute_cost,
        np.zeros(2 * len(penalty)),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": _MAX_ITERATIONS, "ftol": 1e-4},
    )
    sources_yx = start_yx + basis @ (scale * solution.x.reshape(-1, 2))
    return Warp(sources_yx, metric.evaluate(sources_yx[sample_mask][is_tissue])[0]), float(solution.fun)
