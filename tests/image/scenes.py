"""Small inputs, and the formula that the operations are held to."""

import inspect

import numpy as np

from pacx.image import bilateral_filter
from pacx.image.bilateral import plan_filter
from pacx.image.wide_filter import WideFilter


def noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).random(shape).astype(dtype)


def two_regions(*space):
    """A boolean picture or volume, split by a slanted border."""
    position = np.indices(space)
    return position[-1] + 0.3 * position[-2] > 0.6 * space[-1]


def joint_bilateral(values, sites, guide, sigma_color, sigma_spatial, radius, valid=None):
    """The weighted mean, pixel by pixel, of `values` that sit at guide pixels `sites` per axis."""
    positions = np.stack(np.meshgrid(*sites, indexing="ij"), -1).reshape(-1, len(sites))
    values, guide = values.reshape(len(positions), -1).astype(float), guide.astype(float)
    valid = np.ones(len(positions), bool) if valid is None else valid.ravel()
    result = np.full((*guide.shape[:-1], values.shape[1]), np.nan)
    for pixel in np.ndindex(guide.shape[:-1]):
        near = valid & (np.abs(positions - pixel) <= radius).all(1)
        if near.any():
            colour = (guide[tuple(positions[near].T)] - guide[pixel]) / sigma_color
            offset = (positions[near] - pixel) / sigma_spatial
            weights = np.exp(-((colour**2).sum(1) + (offset**2).sum(1)) / 2)
            result[pixel] = weights @ values[near] / weights.sum()
    return result


def area_means(picture, small):
    """What a sensor of that size would read: each pixel's mean over its part of the view."""
    for axis, size in enumerate(small):
        ends = np.arange(size + 1) * picture.shape[axis] / size
        starts = np.arange(picture.shape[axis])
        overlap = np.minimum(ends[1:, None], starts + 1) - np.maximum(ends[:-1, None], starts)
        weights = overlap.clip(0) / ends[1]
        picture = np.moveaxis(np.tensordot(weights, picture, (1, axis)), 0, axis)
    return picture.astype(np.float32)


def wide_filter(image, guide=None, **options):
    """`exact=False`, by the approximation even where the picture is so small that it is slower."""
    job = plan_filter(image, guide, **defaults(bilateral_filter) | options)
    exact = job.operation
    return job._replace(operation=WideFilter(exact.shape, exact.backend, exact.sigma_spatial)).run()


def photograph(name, side=160):
    """The middle of one of scikit-image's."""
    from skimage import data

    whole = getattr(data, name)()
    return whole[tuple([slice((size - side) // 2, (size + side) // 2) for size in whole.shape[:2]])]


def noisy(clean, level):
    return np.random.default_rng(0).normal(clean, level).round().clip(0, 255).astype(np.uint8)


def psnr(found, clean):
    return 10 * np.log10(255**2 / np.mean((found - clean.astype(float)) ** 2))


def defaults(function):
    """Its keyword arguments, all of which its plan needs."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
