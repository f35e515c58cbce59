"""Checks a tuned variant against `reference`, on any rig, at the level of the backend's contract.

There every array's place is ours to choose, results included: each lies in a buffer of NaN, so a
value that nobody writes shows, and so does a write just outside.
"""

import importlib
from typing import NamedTuple

import ml_dtypes
import numpy as np

import pacx
from benchmarks.cuda_machine import run_schedule
from pacx import api
from pacx.kernels.contract import Device
from pacx.kernels.cupy_raw.common.pictures import OLDEST_CAPABILITY
from pacx.kernels.cupy_raw.plan import choice
from pacx.kernels.cupy_raw.plan.arguments import NamedLayout
from pacx.kernels.cupy_raw.plan.schedule import GpuTarget
from pacx.kernels.cupy_raw.run import launcher
from pacx.spec.checks.arrays import check_shapes
from tests.cupy_raw.host.runner import HostBackend

# The largest error, over the expected array's largest magnitude.
TOLERANCES = {"float64": 1e-10, "float32": 5e-5, "tf32": 4e-3, "float16": 4e-3, "bfloat16": 3e-2}
PICTURES = ("x", "guide", "center", "y")
MARGIN = 256  # bytes on each side of an array


class Checked(NamedTuple):
    schedules: list  # that ran: of forward, then of backward
    variants: list  # that each direction takes at the `capability` that was asked for
    results: dict  # `y` and each gradient, as float64


def check(
    variant,
    sample,
    precision,
    rig="host",
    *,
    offset=0,
    result_offset=0,
    capability=90,
    edit=None,
    wrt=None,
    tuned=True,
    band_elements=None,
    **host,
):
    """Runs the sample forward and backward, and compares every result with the reference's.

    Args:
        variant: It must take one of the two directions. None accepts any.
        precision: The dtype of `x`, or "tf32".
        rig: "host", "virtual" for its PTX on the virtual GPU, or "machine" for its machine code.
        offset: Every array starts so many elements after a multiple of 256 bytes.
        result_offset: And every result so many more.
        capability: The card to plan for. The rig "virtual" runs the plan of the card that is there.
        edit: Is given the sample's arguments to change in place, as by planting a NaN.
        wrt: The gradients wanted; all by default, and `()` runs only forward.
        band_elements: The most that a band of K may hold.
        host: Fields of `HostBackend`: `sanitizer`, `backwards`, `fault`.
    """
    function, arguments = getattr(pacx, sample.function), sample.arguments()
    if edit:
        edit(arguments)
    real = "float64" if precision == "float64" else "float32"
    stored = real if precision == "tf32" or "x" not in arguments else precision

    def place(name, shape, values=None):
        operand = name.removeprefix("grad_")
        dtype = "bool" if name == "output_mask" else stored if operand in ("x", "y") else real
        is_picture = operand in PICTURES and (operand != "y" or "x" in arguments)
        start = offset + result_offset * (values is None)
        return _Placed(name, shape, dtype, sample.channels_last and is_picture, start, values)

    for name in sample.shapes:
        arguments[name] = place(name, arguments[name].shape, arguments[name]).values()
    call = api.bind(function, (), arguments)
    problem = check_shapes(call.options, {name: a.shape for name, a in call.arrays.items()})
    inputs = [place(name, array.shape, array) for name, array in call.arrays.items()]
    wanted = [name for name in call.arrays if name != "mask"] if wrt is None else wrt

    noise = np.random.default_rng(1).standard_normal(problem.result_shape)
    grad_y = place("grad_y", problem.result_shape, noise)
    result, pullback = pacx.vjp(function, **arguments, backend="reference")
    outputs = result if call.options.return_mask else (result,)
    expected = [dict(zip(("y", "output_mask")[: 1 + problem.has_divisor], outputs, strict=False))]
    if wanted:
        gradients = pullback(grad_y.values())
        expected.append({f"grad_{name}": gradients[name] for name in wanted})

    target, checked = GpuTarget(capability, precision == "tf32"), Checked([], [], {})
    if band_elements:
        target = target._replace(band_elements=(band_elements, band_elements))
    for truths, given in zip(expected, (inputs, [*inputs, grad_y]), strict=False):
        results = [place(name, truth.shape) for name, truth in truths.items()]
        arrays = [*given, *results]
        misaligned = [array.layout.name for array in arrays if array.start % 16]
        layouts = [array.layout for array in arrays]
        schedule = choice.schedule(problem, layouts, target, misaligned, tuned)
        checked.variants.append(schedule.variant)
        if (card := as_run(target, rig)) != target:
            schedule = choice.schedule(problem, layouts, card, misaligned, tuned)
        RIGS[rig](schedule, arrays, card, **host)
        checked.schedules.append(schedule)
        for array, (name, truth) in zip(results, truths.items(), strict=True):
            assert array.margins_are_whole(), f"{schedule.variant} wrote outside {name}"
            checked.results[name] = array.values()
            error = _error(checked.results[name], truth)
            assert error <= TOLERANCES[precision], f"{schedule.variant}: {name} is {error:.3g} off"
    takers = "+".join(checked.variants).split("+")
    assert variant is None or variant.name in takers, f"it took {checked.variants}"
    if variant and card.capability >= OLDEST_CAPABILITY:
        assert any(variant.name in schedule.variant.split("+") for schedule in checked.schedules)
    return checked


def as_run(target, rig):
    """Tests in tests/gpu must plan for their card, whose shared memory may be far less."""
    return target._replace(capability=launcher.capability(0)) if rig == "virtual" else target


def ragged(sample, growth):
    """The sample with each picture's axes longer, by one number for each; a picture that was
    some times as large as the smallest stays so."""
    rank = len(growth)
    pictures = {"x", "guide", "center", "mask", "kernel", "logits"} & sample.shapes.keys()
    pictures = {name for name in pictures if max(sample.shapes[name][-rank:]) > 1}
    smallest = np.min([sample.shapes[name][-rank:] for name in pictures], axis=0)

    def grown(sizes):
        return tuple((sizes + np.rint(sizes / smallest).astype(int) * growth).tolist())

    shapes = {
        name: (*shape[:-rank], *grown(np.array(shape[-rank:]))) if name in pictures else shape
        for name, shape in sample.shapes.items()
    }
    options = dict(sample.options)
    if "size" in options:
        options["size"] = grown(np.broadcast_to(options["size"], rank))
    return sample._replace(shapes=shapes, options=options)


def _error(found, expected):
    finite = np.isfinite(expected)
    if not np.array_equal(np.isfinite(found), finite):
        return np.inf
    largest = np.abs(expected[finite]).max(initial=1e-3)  # a sum may cancel to nothing
    return np.abs(found[finite] - expected[finite]).max(initial=0) / largest


class _Placed:
    """An array, `start` bytes into `memory`."""

    def __init__(self, name, shape, dtype, channels_last, offset, values):
        kind = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
        self.start = MARGIN + offset * kind.itemsize
        self.end = self.start + int(np.prod(shape)) * kind.itemsize
        spare = np.full(self.end + 2 * MARGIN, 0xFF, np.uint8)
        self.memory = spare[-spare.ctypes.data % MARGIN :][: self.end + MARGIN]
        elements = self.memory[self.start : self.end].view(kind)
        if channels_last:
            self.array = np.moveaxis(elements.reshape(shape[0], *shape[2:], shape[1]), -1, 1)
        else:
            self.array = elements.reshape(shape)
        if values is not None:
            self.array[...] = values
        strides = tuple(stride // kind.itemsize for stride in self.array.strides)
        self.layout = NamedLayout(name, tuple(shape), strides, dtype)

    def values(self):
        elements = self.array.view(np.uint8) if self.array.dtype == bool else self.array
        return np.array(elements, np.float64, order="C")

    def margins_are_whole(self):
        return (self.memory[: self.start] == 0xFF).all() and (self.memory[self.end :] == 0xFF).all()


def _on_host(schedule, arrays, target, **options):
    runner = HostBackend(target, **options).load(schedule, [a.layout.name for a in arrays])
    runner([array.array.ctypes.data for array in arrays], None)


def _as_machine_code(schedule, arrays, target, **options):
    addresses = {array.layout.name: array.array.ctypes.data for array in arrays}
    run_schedule(schedule, [array.layout for array in arrays], addresses, **options)


def _through_cupy(schedule, arrays, target):
    """For tests in tests/gpu, which run on the virtual GPU or on a card."""
    cupy = importlib.import_module("cupy")
    with cupy.cuda.using_allocator(None):  # a pool would hide a read of unwritten scratch
        moved = [cupy.asarray(array.memory) for array in arrays]
        addresses = [to.data.ptr + array.start for to, array in zip(moved, arrays, strict=True)]
        context = importlib.import_module("pacx.adapters.cupy").ADAPTER.context(Device("cuda"))
        launcher.Launcher(0, schedule, [array.layout.name for array in arrays])(addresses, context)
    for source, array in zip(moved, arrays, strict=True):
        source.get(out=array.memory)


RIGS = {"machine": _as_machine_code, "host": _on_host, "virtual": _through_cupy}
