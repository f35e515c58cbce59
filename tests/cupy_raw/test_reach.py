"""Which variants the manual's recipes and `pacx.image` reach on an H100.

A change that sends one of them to the general path shows here.
"""

import ctypes
import re
from math import prod

import numpy as np
import pytest
import torch

import pacx
import pacx.image
from pacx.kernels.cupy_raw import backend
from pacx.kernels.cupy_raw.plan import choice
from pacx.kernels.cupy_raw.plan.arguments import named
from pacx.kernels.cupy_raw.plan.schedule import ITEM_BYTES, GpuTarget
from pacx.kernels.stages import is_result
from tests.cupy_raw.host.runner import installed
from tests.subprocesses import ROOT

PAGE = (ROOT / "docs" / "recipes.md").read_text()
SIZE, SMALL = (64, 96), (8, 12)
FEW, MANY, GIVEN = "pool_few_channels", "pool_many_channels", "pool_given_taps"
TILED_CELLS, LARGE_CELLS = "pool_tiled_cells", "pool_large_cells"


class Noting:
    """A backend that notes who would take each call. Its results are zero."""

    READS_HALF, AFFINITIES = backend.READS_HALF, backend.AFFINITIES

    def __init__(self):
        self.variants = {"forward": set(), "backward": set()}

    def plan(self, problem, layouts, target):
        schedule = choice.schedule(problem, named(layouts), GpuTarget(90))
        self.variants["forward" if "y" in layouts else "backward"] |= {*schedule.variant.split("+")}

        class Zeros:
            def run(self, addresses, context):
                for (name, layout), address in zip(layouts.items(), addresses, strict=True):
                    if is_result(name):
                        ctypes.memset(address, 0, prod(layout.shape) * ITEM_BYTES[layout.dtype])

        return Zeros()


def reached(run):
    """By calls of pacx's operators, forward and backward. Scores are a backward of pooling."""
    noting = Noting()
    with installed(noting) as name, pacx.use_backend(name):
        run()
    return tuple(" ".join(sorted(names)) for names in noting.variants.values())


def pictures(*channels, size=SIZE):
    return [(1, count, *size) for count in channels]


# The shapes of each recipe's tensors, its other arguments, and what it reaches.
RECIPES = {
    "carafe": ([(1, 64, 32, 48), *pictures(25)], {}, (TILED_CELLS, TILED_CELLS)),
    "reflected_carafe": ([(1, 64, 32, 48), *pictures(25)], {}, (TILED_CELLS, TILED_CELLS)),
    "convex_upsample": (pictures(2, 576, size=SMALL), {}, (TILED_CELLS, TILED_CELLS)),
    "neighbourhood_attention": (pictures(64, 64, 64), {"heads": 2}, (MANY, MANY)),
    "naf_upsample": ([(1, 384, 9, 12), (1, 256, 72, 96)], {"heads": 4}, (LARGE_CELLS, LARGE_CELLS)),
    "featup_upsample": ([(1, 384, 32, 48), *pictures(32), (), ()], {}, (MANY, MANY)),
    "cost_volume": (pictures(64, 64), {}, (MANY, MANY)),
    "involution": (pictures(64, 4 * 49), {}, (MANY, MANY)),
    "denoise": (pictures(3, 441), {}, (GIVEN, GIVEN)),
    "pamr": (pictures(21, 3), {"steps": 1}, (MANY, f"{GIVEN} {MANY}")),
    "cspn": (pictures(1, 8, 1), {"steps": 1}, (GIVEN, GIVEN)),
    "convcrf_message": ([*pictures(21, 5), (5,)], {}, (MANY, MANY)),
    "crf_message": ([*pictures(21, 5), (5,)], {}, (MANY, MANY)),
    "gated_crf_loss": ([*pictures(21, 5), (5,), *pictures(1, 1)], {}, (FEW, FEW)),
    "confident_filter": (pictures(1, 1, 3), {}, (FEW, FEW)),
}


def test_every_recipe_that_calls_pacx_is_listed():
    assert set(re.findall(r"^def (\w+)", PAGE, re.MULTILINE)) - RECIPES.keys() == {"flow_from"}


@pytest.mark.parametrize("name", RECIPES)
def test_what_a_recipe_reaches(name):
    recipes, (shapes, options, expected) = {}, RECIPES[name]
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)), recipes)
    tensors = [(1 + torch.rand(shape)).requires_grad_() for shape in shapes]
    assert reached(lambda: recipes[name](*tensors, **options).sum().backward()) == expected


RNG = np.random.default_rng(0)
PHOTOGRAPH = RNG.random((*SIZE, 3), np.float32)
DEPTH = RNG.random((16, 24), np.float32)
IMAGE_CALLS = {
    "bilateral_filter": ([PHOTOGRAPH], {}, FEW),
    "bilateral_filter wide": ([PHOTOGRAPH], {"sigma_spatial": 16, "exact": False}, "general"),
    "denoise": ([PHOTOGRAPH], {}, FEW),
    "upsample": ([DEPTH, PHOTOGRAPH], {}, FEW),
    "upsample point": ([DEPTH, PHOTOGRAPH], {"sampling": "point"}, FEW),
    "upsample area": ([DEPTH, PHOTOGRAPH], {"sampling": "area"}, FEW),
    "refine_labels": ([RNG.random((*SIZE, 21), np.float32), PHOTOGRAPH], {}, f"{FEW} {MANY}"),
}


@pytest.mark.parametrize("name", IMAGE_CALLS)
def test_what_an_image_function_reaches(name):
    arrays, options, expected = IMAGE_CALLS[name]
    function = getattr(pacx.image, name.split()[0])
    with np.errstate(all="ignore"):
        assert reached(lambda: function(*arrays, **options)) == (expected, "")
