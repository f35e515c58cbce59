"""The pixels of a tile of the picture, summed up as a few groups of like colour.

Arrays are `(tiles, channels, pixels)` or `(tiles, channels, groups)`. The guide is in units of
`sigma_color`. A group is taken for a normal distribution of the guide, with the image a linear
function of it. A Gaussian weighs such a group in closed form.
"""

from __future__ import annotations

from itertools import accumulate, pairwise
from math import inf
from typing import NamedTuple

from pacx.image.arrays import (
    any_over,
    cast,
    clamp,
    concat,
    dtype_of,
    mean_over,
    namespace,
    positions,
    shape_of,
    table_for,
)
from pacx.spec.problem import Array

_HALVINGS = 3
GROUPS: int = 2**_HALVINGS
ROUNDING = 1e-5  # of a sum of squares, with room to spare


class Groups(NamedTuple):
    mass: Array  # how many valid pixels each has
    log_volume: Array  # the logarithm of the determinant of the guide's covariance plus one
    place: Array  # the means of their positions,
    guide: Array  # of their guide
    image: Array  # and of their values
    precision: Array  # the inverse of that matrix, as (tiles, G, G, groups)
    slopes: Array  # of the image over the guide, as (tiles, G, C, groups)

    @classmethod
    def of(cls, fields: Array, guides: int, channels: int) -> Groups:
        """From the one array that `grouped` makes."""
        tiles, _, groups = shape_of(fields)
        ends = accumulate([1, 1, 2, guides, channels, guides * (guides + channels)], initial=0)
        mass, log_volume, place, guide, image, rest = (fields[:, a:b, :] for a, b in pairwise(ends))
        solved = namespace(rest).reshape(rest, (tiles, guides, guides + channels, groups))
        precision, slopes = solved[:, :, :guides, :], solved[:, :, guides:, :]
        return cls(mass, log_volume, place, guide, image, precision, slopes)


def grouped(weights: Array, features: Array, guides: int) -> Array:
    """The fields of `Groups` as one array, from `features`: the place, the guide and the image."""
    xp, (tiles, count, pixels) = namespace(features), shape_of(features)
    origin = mean_over(features, 2)
    features = features - origin
    colours, values = features[:, 2 : 2 + guides, :], features[:, 2:, :]
    members = _split(weights, colours)
    products = colours[:, :, None, :] * values[:, None, :, :]
    products = xp.reshape(products, (tiles, guides * (count - 2), pixels))
    mass, (means, moments) = _means(members, features, products)
    moments = xp.reshape(moments, (tiles, guides, count - 2, GROUPS))
    covariance = moments - means[:, 2 : 2 + guides, None, :] * means[:, None, 2:, :]

    identity = cast(one_hot(guides, features), dtype_of(features))[None, :, :, None]
    squared = xp.sum(identity * moments[:, :, :guides, :], axis=(1, 2), keepdims=True)
    widened = covariance[:, :, :guides, :] + identity * (1 + ROUNDING * squared)
    sides = [widened, xp.broadcast_to(identity, shape_of(widened)), covariance[:, :, guides:, :]]
    solved, log_volume = _eliminated(xp.concat(sides, axis=2))
    solved = xp.reshape(solved[:, :, guides:, :], (tiles, guides * (count - 2), GROUPS))
    return xp.concat([mass, log_volume, means + origin, solved], axis=1)


def one_hot(count: int, like: Array) -> Array:
    """The boolean identity matrix."""
    numbers = positions(slice(0, count), like)
    return table_for(like, numbers[:, None] == numbers[None, :])


def _split(members: Array, colours: Array) -> Array:
    """Halves each group at its mean, on its most varied channel, until there are `GROUPS`."""
    xp, squares = namespace(colours), colours * colours
    channel = table_for(colours, positions(slice(0, shape_of(colours)[1]), colours))[:, None]
    for _ in range(_HALVINGS):
        _, (means, mean_squares) = _means(members, colours, squares)
        widest = xp.argmax(mean_squares - means * means, axis=1, keepdims=True) == channel
        is_above = widest[..., None] & (colours[:, :, None, :] > means[..., None])
        upper = members * cast(any_over(is_above, 1)[:, 0, ...], dtype_of(members))
        members = xp.concat([upper, members - upper], axis=1)
    return members


def _means(members: Array, *features: Array) -> tuple[Array, list[Array]]:
    """Each group's mass, and its means. Groups take turns, so that no array has them all."""
    xp, turns = namespace(members), range(shape_of(members)[1])
    mass = xp.sum(members, axis=2)[:, None, :]
    sums = [
        xp.stack([xp.sum(each * members[:, i : i + 1, :], axis=2) for i in turns], axis=2)
        for each in features
    ]
    return mass, [each / clamp(mass, 1, inf) for each in sums]


def _eliminated(rows: Array) -> tuple[Array, Array]:
    """Gauss-Jordan on `(tiles, G, G + more, groups)`, and the logarithm of the determinant.

    No pivot is below one, so none needs choosing. CuPy's own solvers would need cuSOLVER.
    """
    xp, count = namespace(rows), shape_of(rows)[1]
    is_row, pivots = one_hot(count, rows), []
    for i in range(count):
        pivots.append(clamp(rows[:, i : i + 1, i, :], 1, inf))
        row = rows[:, i : i + 1, :, :] / pivots[-1][:, :, None, :]
        rows = xp.where(is_row[i, :, None, None], row, rows - rows[:, :, i : i + 1, :] * row)
    return rows, xp.sum(xp.log(concat(pivots, 1)), axis=1, keepdims=True)
