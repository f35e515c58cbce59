"""ONNX models hold only standard operators, and give pacx's results at other sizes too."""

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from pacx import api
from pacx.adapters.torch import formula
from pacx.testing import relative_error
from tests.pytorch import test_windows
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


def test_the_graph_of_few_channels_does_not_grow_with_the_window():
    """ONNX's optimiser takes minutes over a few thousand nodes."""

    def nodes(window):
        def pool(x):
            options = {"padding": "same", "normalize": True}
            return formula.evaluate(api.Call(*api.bind(api.pool, (x, x, window), options)))

        return len(make_fx(pool)(torch.rand(1, 3, 200)).graph.nodes)

    assert nodes(169) == nodes(9) < nodes(3) + 200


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
