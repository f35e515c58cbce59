"""Small inputs, and the formula that the operations are held to."""

import numpy as np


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
