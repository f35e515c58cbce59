"""The general kernels through NVRTC, down to each architecture's machine code.

PACX_TEST_ALL_KERNELS=1 compiles every precision on every architecture, which takes minutes.
"""

import os
import re

import numpy as np
import pytest

import pacx
from benchmarks.cuda_offline import ARCHITECTURES, compile_kernel, plan_call, shaped
from benchmarks.cuda_workloads import PRECISIONS, plan_workload
from pacx.bench.workloads import WORKLOADS
from pacx.kernels.cupy_raw.run import source
from tests.cupy_raw.cases import KERNELS, declared

ALL = os.environ.get("PACX_TEST_ALL_KERNELS", "0") != "0"
EVERY_PRECISION = ("float16", "bfloat16", "float64", "tf32", "float32")
PRODUCTS = {"conv", "conv_grad_input", "conv_grad_weight"}
SAMPLED = ("refine", "bilateral", "attend")  # between them they take nearly every general kernel
# What every one of the architectures gives a block without being asked for more.
SHARED_BYTES = 48 * 1024


def small_calls(length, dilation):
    """They reach every kernel, with most options on and windows that compile quickly."""
    pictures = {"x": shaped(2, 6, length), "guide": shaped(2, 2, length)}
    pictures |= {"padding": dilation, "dilation": dilation}
    mask = {"mask": shaped(2, 1, length), "return_mask": True}
    power = pacx.InversePower([0.1, 0.2], shaped(2), asymmetric=True, channel_wise=True)
    dense = {"weight": shaped(6, 6, 3), "bias": shaped(6), "affinity": power, "normalize": True}
    up = {"guide": shaped(2, 2, 2 * length - 1), "stride": 2}
    spatial = pacx.Gaussian(2.0, 3.0, channel_wise=True)
    yield pacx.conv_transpose, pictures | mask | dense | up
    yield pacx.pool, pictures | mask | {"kernel_size": 3, "affinity": spatial, "normalize": True}
    given = {"guide": None, "kernel": shaped(2, 1, 3, length), "weight": shaped(3)}
    yield pacx.pool, pictures | given | {"kernel_size": 3}


def small_launches(precision, architecture, length=40, dilation=1):
    return [
        launch
        for call in small_calls(length, dilation)
        for planned in plan_call(*call, precision, architecture, tuned=False)
        for launch in planned.plan.launches
    ]


def parameter_widths(ptx):
    (parameters,) = re.findall(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)
    found = re.findall(r"\.param .*?\.[a-z](\d+) .*?\w+(?:\[(\d+)\])?,?$", parameters, re.MULTILINE)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def check(launch, architecture):
    compiled = compile_kernel(launch.kernel, architecture)
    assert f".entry {source.symbol(launch.kernel)}(" in compiled.ptx
    assert {name for name, _ in launch.kernel.constants} <= declared(launch.kernel.name)
    assert "warning" not in compiled.log
    assert compiled.static_shared_bytes + launch.shared_bytes <= SHARED_BYTES
    assert parameter_widths(compiled.ptx) == [8 * len(fields) for fields in launch.arguments]
    assert not re.search(r"\b(atom|red)\.", compiled.ptx)
    if dict(launch.kernel.types)["Real"] == "float32":
        assert not re.search(r"\b(add|sub|mul|fma|div|rcp)\S*\.f64", compiled.ptx)
    return compiled


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles(architecture):
    """In the short form, architectures take turns at precisions, options and 64-bit indices."""
    turn = ARCHITECTURES.index(architecture)
    for precision in EVERY_PRECISION if ALL else [EVERY_PRECISION[turn % 5]]:
        length, dilation = 2**28 if turn == 5 else 40, 3001 if turn in (1, 4) else 1
        launches = small_launches(precision, architecture, length, dilation)
        by_name = {launch.kernel.name: launch for launch in launches[:: (-1) ** turn]}
        assert by_name.keys() == KERNELS
        for launch in launches if ALL else by_name.values():
            check(launch, architecture)


@pytest.mark.parametrize(
    "architecture",
    [75, *[pytest.param(a, marks=pytest.mark.exhaustive) for a in ARCHITECTURES[1:]]],
)
def test_the_kernels_for_cells_logits_and_borders_compile(architecture):
    precision = EVERY_PRECISION[ARCHITECTURES.index(architecture) % 5]
    common = {"x": shaped(2, 4, 9), "guide": shaped(2, 4, 9), "logits": shaped(1, 1, 3, 1)}
    common |= {"kernel_size": 3, "border": "reflect", "normalize": True}
    common["affinity"] = pacx.DotProduct(shaped(2), shaped(1), heads=2)
    launches = [
        launch
        for options in ({"size": 20}, {"padding": 1})
        for planned in plan_call(pacx.pool, common | options, precision, architecture, tuned=False)
        for launch in planned.plan.launches
    ]
    by_name = {launch.kernel.name: launch for launch in launches}
    assert by_name.keys() >= {"pad", "fold", "grad_logits", "adapt_cells_grad_neighbours"}
    for launch in by_name.values():
        check(launch, architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("precision", "oldest", "instruction"),
    [("float16", 75, "k16.f32.f32"), ("bfloat16", 80, "k16.f32.bf16"), ("tf32", 80, "k8.f32.tf32")],
)
def test_products_run_on_tensor_cores_where_they_exist(
    precision, oldest, instruction, architecture
):
    for launch in small_launches(precision, architecture):
        if launch.kernel.name in (PRODUCTS if ALL else {"conv"}):
            ptx = check(launch, architecture).ptx
            used = f"wmma.mma.sync.aligned.row.col.m16n16{instruction}" in ptx
            assert used == (architecture >= oldest)


@pytest.mark.parametrize("architecture", ARCHITECTURES if ALL else [90])
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in SAMPLED else pytest.mark.exhaustive) for n in WORKLOADS],
)
def test_a_workloads_general_kernels_keep_everything_in_registers(name, architecture):
    for precision in PRECISIONS if ALL else ("bfloat16", "tf32"):
        for planned in plan_workload(WORKLOADS[name], precision, architecture, tuned=False):
            for launch in planned.plan.launches:
                compiled = check(launch, architecture)
                found = (compiled.spilled_bytes, compiled.stack_bytes)
                assert found == (0, 0), source.symbol(launch.kernel)


@pytest.fixture
def edited(monkeypatch):
    """Compiles a kernel with an edit to its text."""

    def compile_edited(kernel, old, new):
        text = source.text(kernel.name)
        assert old in text
        monkeypatch.setattr(source, "text", lambda name: text.replace(old, new))
        return compile_kernel.__wrapped__(kernel, 90)

    return compile_edited


def first(name):
    return next(launch for launch in small_launches("float32", 90) if launch.kernel.name == name)


def test_a_wrong_argument_width_shows_in_the_ptx(edited):
    launch = first("sum_rows")
    widths = parameter_widths(edited(launch.kernel, "Field rows", "int rows").ptx)
    planned = [8 * len(fields) for fields in launch.arguments]
    assert np.subtract(planned, widths).tolist() == [0, 4] + [0] * (len(planned) - 2)


def test_an_array_that_leaves_the_registers_shows_in_the_log(edited):
    old, new = "k[tap.slot] * gain[tap.row]", "k[tap.slot + heads] * gain[tap.row]"
    assert edited(first("adapt").kernel, old, new).stack_bytes > 0
