"""ONNX models hold only standard operators, and give pacx's results at other sizes too."""

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from torch.testing import assert_close

import pacx
from pacx import api
from pacx.adapters.torch import compat, formula
from pacx.testing import relative_error
from tests.pytorch import models, test_windows
from tests.strategies import calls

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@given(calls(dtypes=("float64",), largest=(12, 5, 2), windows=None))
def test_the_exported_formula_equals_the_reference(drawn):
    function, arguments = drawn
    options, arrays = api.bind(function, (), arguments)
    found = formula.evaluate(api.Call(options, {n: torch.tensor(a) for n, a in arrays.items()}))
    expected = function(**arguments, backend="reference")
    for ours, truth in zip(found, expected if options.return_mask else [expected], strict=True):
        assert ours.shape == truth.shape
        assert relative_error(ours.numpy(), truth) < 1e-10


def assert_exports(module, inputs, others):
    """Each axis on which `others` differ from `inputs` is dynamic."""
    sizes = [
        {axis: torch.export.Dim.DYNAMIC for axis in range(a.ndim) if a.shape[axis] != b.shape[axis]}
        for a, b in zip(inputs, others, strict=True)
    ]
    sizes = [tuple(sizes)] if isinstance(module, test_windows.Module) else sizes
    program = torch.onnx.export(module.eval(), tuple(inputs), dynamic_shapes=sizes, dynamo=True)
    model = program.model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for tensors in (inputs, others):
        feed = {
            i.name: t.detach().numpy() for i, t in zip(session.get_inputs(), tensors, strict=True)
        }
        expected = module(*tensors)
        expected = expected if isinstance(expected, tuple) else (expected,)
        assert_close(
            tuple(torch.from_numpy(np.array(y)) for y in session.run(None, feed)), expected
        )


QUICK = ("transposed", "loose")


@pytest.mark.parametrize(
    "kind",
    [k if k in QUICK else pytest.param(k, marks=pytest.mark.exhaustive) for k in models.KINDS],
)
def test_a_layer(kind):
    layer, x, guide = models.build(kind, torch.float32)
    stride = 2 if getattr(layer, "transposed", False) else 1

    def grown(image, more):
        return torch.randn(*image.shape[:2], *[n + more + a for a, n in enumerate(image.shape[2:])])

    def pair(more):
        larger = grown(x, more)
        added = [
            stride * (new - old) for new, old in zip(larger.shape[2:], x.shape[2:], strict=True)
        ]
        return larger, torch.randn(*guide.shape[:2], *np.add(guide.shape[2:], added)) / 2

    assert_exports(layer, pair(4), pair(7))


@pytest.mark.exhaustive
def test_attention_with_a_dynamic_size():
    def inputs(small, large):
        shapes = [(1, 2, *small), (1, 4, *small), (1, 4, *large), (1, 1, 3, 3, 1, 1), (2,), (2,)]
        return [torch.rand(shape) + 0.5 for shape in shapes]

    assert_exports(
        test_windows.Module(test_windows.attend), inputs((4, 5), (9, 12)), inputs((6, 3), (7, 30))
    )


@pytest.mark.exhaustive
def test_masks_borders_and_drop_ins():
    def several(x, masks):
        y, mask = pacx.pool(
            x, x, 3, padding=1, border="reflect", mask=x[:, :1] > 0, return_mask=True
        )
        return compat.carafe(y, masks, 3, 1, 2), mask, pacx.adapting_kernel(x, 3, border="edge")

    def inputs(height, width):
        return [torch.randn(1, 2, height, width), torch.randn(1, 9, 2 * height, 2 * width)]

    assert_exports(test_windows.Module(several), inputs(5, 6), inputs(8, 4))
