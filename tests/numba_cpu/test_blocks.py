"""Calls that are cut into many blocks, at the edges of their memory."""

import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pacx
from pacx.adapters.numpy import ADAPTER, arranged
from pacx.kernels.numba_cpu import bilateral, blocking, jit, launch, pages, plan, wide
from pacx.kernels.numba_cpu.arena import KEPT_BYTES, Arena
from pacx.testing import assert_matches_reference
from tests import targets
from tests.helpers import noise
from tests.strategies import LAYOUTS, calls


@pytest.fixture
def retune(monkeypatch):
    """`monkeypatch.setattr`, for what plans are made from: none is kept from before or after."""

    def forget_plans():
        forget_plans()
        plan.plan_for.cache_clear()
        blocking.choose_blocking.cache_clear()

    forget_plans()
    yield monkeypatch.setattr
    forget_plans()


@pytest.fixture
def small_blocks(retune):
    retune(blocking, "SCRATCH_BYTES", 1000)
    retune(plan, "THREADED_CYCLES", 0)


@pytest.fixture
def any_pooling_is_wide(retune):
    retune(wide, "FEWEST_TAPS", 0)
    retune(wide, "LEAST_FILL", 0)
    retune(bilateral, "suits", lambda *_: False)  # or it would take the calls of few channels


def guarded(shape, dtype, at_end):
    """An array that ends, or starts, at a page which cannot be touched."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory[:] = 0xFF  # NaN, so that an element that is never written shows
    for offset in (0, page + inner):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + inner - size if at_end else page
    return memory[start : start + size].view(dtype).reshape(shape)


@pytest.mark.usefixtures("small_blocks")
@given(calls(layouts=("contiguous", "channels_last"), largest=(200, 20, 5)))
def test_many_blocks_on_threads_match_the_reference(call):
    function, arguments = call
    assert_matches_reference(function, **arguments)


def guarded_arena(size, at_end):
    made = object.__new__(Arena)
    made.bytes = guarded(-(-size // 64) * 64, np.uint8, at_end)
    made.size, made.address = KEPT_BYTES + 1, made.bytes.ctypes.data
    return made


def compare_between_guard_pages(function, arguments, at_end):
    def place(array):
        order = np.argsort(array.strides, kind="stable")[::-1]
        copy = guarded(array.transpose(order).shape, array.dtype, at_end).transpose(order.argsort())
        copy[...] = array
        return copy

    placed = {n: place(a) if isinstance(a, np.ndarray) else a for n, a in arguments.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ADAPTER, "empty", lambda v, _: arranged(guarded(v.shape, v.dtype, at_end), v))
        patch.setattr(Arena, "take", lambda size: guarded_arena(size, at_end))
        assert_matches_reference(function, **placed)


@pytest.mark.parametrize("at_end", [True, False])
@given(call=calls(layouts=("contiguous", "channels_last")))
def test_no_access_strays_past_an_array_or_the_scratch(at_end, call):
    compare_between_guard_pages(*call, at_end)


@pytest.mark.usefixtures("any_pooling_is_wide")
@given(calls(layouts=LAYOUTS, functions=[pacx.pool, pacx.pool_transpose]), st.booleans())
def test_pooling_with_channels_in_the_lanes(call, at_end):
    function, arguments = call
    arguments.pop("mask", None)
    compare_between_guard_pages(function, arguments, at_end)


@given(calls(largest=(20, 5, 2)), st.booleans())
def test_a_repeated_small_call_on_other_memory(call, at_end):
    """The second call on torch tensors takes the shortcut, if there is one."""
    function, arguments = call
    on_torch = targets.open_target("numba_cpu:torch")
    if "affinity" in arguments:
        plain = {name: np.asarray(v).tolist() for name, v in vars(arguments["affinity"]).items()}
        arguments["affinity"] = type(arguments["affinity"])(**plain)
    on_torch.compare(function, **arguments)
    other = {
        n: a**2 if n != "mask" and isinstance(a, np.ndarray) else a for n, a in arguments.items()
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Arena, "take", lambda size: guarded_arena(size, at_end))
        on_torch.compare(function, **other)


def test_a_repeated_small_step_is_one_compiled_call_each_way(monkeypatch):
    on_torch = targets.open_target("numba_cpu:torch")
    x, guide, weight, bias = noise((1, 2, 5, 7), (1, 3, 5, 7), (4, 2, 3, 3), (4,))
    on_torch.compare(pacx.conv, x, guide, weight, bias)
    monkeypatch.delattr(launch, "run")
    on_torch.compare(pacx.conv, 2 * x, guide, weight, bias)


@pytest.mark.parametrize("function", [pacx.conv, pacx.conv_transpose])
def test_the_bits_do_not_depend_on_the_number_of_threads(function):
    x, guide, weight, bias = noise((2, 20, 90, 110), (1, 3, 90, 110), (20, 20, 5, 5), (20,))
    affinity = pacx.Gaussian(np.full(3, 2.0), np.array(3.0))
    runs = []
    for threads in (1, 2, 5):
        pacx.set_num_threads(threads)
        y, pullback = pacx.vjp(function, x, guide, weight, bias, padding=2, affinity=affinity)
        runs.append((y, pullback(x)))
    np.testing.assert_equal(runs[1:], runs[:1] * 2)


@pytest.mark.parametrize("shape", [(65_536, 2, 2, 3), (1, 2, 70_000, 3), (1, 2, 3, 70_000)])
def test_a_long_axis(shape):
    x, guide, weight = noise(shape, shape, (2, 2, 3, 3))
    assert_matches_reference(pacx.conv, x, guide, weight, padding=1)


def test_more_than_two_billion_elements():
    """`x` is a view over untouched pages, whose last channel starts past 2^31."""
    side, channels = 2**15, 3
    memory = mmap.mmap(-1, 4 * channels * side * side, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    x = np.frombuffer(memory, np.float32).reshape(1, channels, side, side)
    step, guide = 4096, np.broadcast_to(noise((side,)), (1, 1, side, side))
    x[0, -1, ::step, ::step] = values = noise((8, 8))
    y = pacx.pool(x, guide, 3, padding=1, stride=step)
    np.testing.assert_array_equal(y[0, -1], values)


@pytest.mark.parametrize("start", [4096, 4100])
def test_huge_pages_are_asked_for_only_inside_a_large_result(monkeypatch, start):
    asked = []
    monkeypatch.setattr(pages, "_madvise", lambda: lambda *arguments: asked.append(arguments))
    pages.prefer_huge(start, pages.FRESH_BYTES - 1)
    pages.prefer_huge(start, pages.FRESH_BYTES)
    ((address, size, _),) = asked
    assert address % mmap.PAGESIZE == size % mmap.PAGESIZE == 0
    assert start <= address < address + size <= start + pages.FRESH_BYTES


def test_a_new_size_compiles_nothing():
    def train(height, width):
        x, guide, weight = noise((1, 4, height, width), (1, 3, height, width), (4, 4, 3, 3))
        pacx.vjp(pacx.conv, x, guide, weight, padding=1)[1](x)
        return jit.stage.cache_info().misses + jit.entry.cache_info().misses

    assert train(8, 8) == max(train(1 + 3 * i, 96 - 5 * i) for i in range(20))


def test_the_callers_float_mode_is_restored():
    pacx.pool(*noise((1, 1, 8), (1, 1, 8)), 3)
    assert np.float32(1e-38) / np.float32(100) > 0
