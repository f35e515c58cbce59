"""The launches that calls make, found with no GPU and no memory."""

import itertools
from math import prod

import pacx
from pacx import api
from pacx.adapters.dlpack import contiguous_strides
from pacx.kernels.contract import Buffer
from pacx.kernels.numba_cuda import apply, basic, guide, plan
from pacx.spec.checks.arrays import check_shapes

KERNELS = {
    function
    for module in (apply, basic, guide)
    for name, function in vars(module).items()
    if hasattr(function, "py_func")
    and function.py_func.__module__ == module.__name__
    and not name.startswith("_")
}


class Memory:
    """Hands out addresses, far apart, and remembers each allocation's extent."""

    def __init__(self):
        self.starts, self.extents = itertools.count(2**48, 2**48), {}

    def allocate(self, shape, dtype):
        start = next(self.starts)
        self.extents[start] = prod(shape)
        return Buffer(start, tuple(shape), contiguous_strides(shape), dtype, start)


class Shaped:
    """Stands for an array."""

    def __init__(self, *shape):
        self.shape = shape


def launches(function, *args, dtype="float32", memory=None, **kwargs):
    """Forward, and backward to everything."""
    allocate = (memory or Memory()).allocate
    call = api.bind(function, args, kwargs)
    problem = check_shapes(call.options, {name: a.shape for name, a in call.arrays.items()})
    inputs = {name: allocate(array.shape, dtype) for name, array in call.arrays.items()}
    outputs = {"y": allocate(problem.result_shape, dtype)}
    if call.options.return_mask:
        outputs["output_mask"] = allocate(problem.output_mask_shape, "bool")
    gradients = {name: allocate(b.shape, dtype) for name, b in inputs.items() if name != "mask"}
    found = plan.forward(problem, inputs, outputs, allocate)
    return found + plan.backward(problem, inputs | {"grad_y": outputs["y"]}, gradients, allocate)


def of_every_kernel(dtype):
    """Launches that reach each kernel."""
    operands = Shaped(2, 2, 8, 8), Shaped(1, 3, 8, 8), Shaped(4, 2, 3, 3), Shaped(4)
    found = [plan.fill(0, Memory().allocate((3,), dtype))]
    for affinity in (pacx.Gaussian(), pacx.InversePower(0.5, -1)):
        options = {"affinity": affinity, "normalize": True, "return_mask": True}
        found += launches(pacx.conv, *operands, dtype=dtype, **options)
    return found
