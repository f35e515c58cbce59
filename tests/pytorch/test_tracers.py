"""Whatever traces, counts or fakes a call sees it, forward and backward, first call or not."""

import pytest
import torch
from torch import func
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from pacx.adapters import torch as pac
from pacx.adapters.launch import forget_plans
from pacx.adapters.torch.operators.form import in_forward_mode
from tests.pytorch import models
from tests.recorded import DATA
from tests.subprocesses import run_python


@pytest.fixture(params=["first call", "repeated call"])
def conv(request):
    layer, x, guide = models.build("conv")
    forget_plans()
    if request.param == "repeated call":
        models.result_and_gradients(layer, x, guide, parameters=layer.parameters())
    return layer, x, guide


def gradient_of(layer, guide):
    return func.grad(lambda x: layer(x, guide.detach()).square().sum())


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
def test_linearize_of_a_gradient(conv):
    layer, x, guide = conv
    x, step, layer = x.detach(), torch.randn_like(x), layer.requires_grad_(False)
    found, linear = func.linearize(gradient_of(layer, guide), x)
    plain = gradient_of(models.UnfoldConv(layer), guide)
    assert_close((found, linear(step)), func.jvp(plain, (x,), (step,)))


def test_make_fx_of_a_gradient(conv):
    layer, x, guide = conv
    graph, other = make_fx(gradient_of(layer, guide))(x.detach()), torch.randn_like(x)
    assert_close(graph(other), gradient_of(models.UnfoldConv(layer), guide)(other))


def test_a_dispatch_mode_sees_both_directions(conv):
    layer, x, guide = conv
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **kwargs or {})

    y = layer(x, guide).sum()
    with Recorder():
        y.backward()
        with torch.no_grad():
            layer(x, guide)
    assert [name for name in seen if "pacx" in name] == [
        "pacx::live_backward_4",
        "pacx::live_forward_1",
    ]


def test_real_tensors_give_a_fake_result_in_a_fake_mode(conv):
    layer, x, guide = conv
    with FakeTensorMode(allow_non_fake_inputs=True):
        y = layer(x, guide)
        (gradient,) = torch.autograd.grad(y.sum(), x)
    assert (type(y), type(gradient)) == (FakeTensor, FakeTensor)
    assert (y.shape, gradient.shape) == ((2, 3, 4, 5), x.shape)


@pytest.mark.parametrize("held", [0, 64])
@pytest.mark.parametrize("name", ["weight", "x", "guide"])
def test_a_freed_storage_is_an_error(conv, name, held):
    layer, x, guide = conv
    y = layer(x, guide)
    {"weight": layer.weight, "x": x, "guide": guide}[name].untyped_storage().resize_(held)
    with pytest.raises(RuntimeError, match=f"{name} has a storage of {held} bytes"):
        layer(x, guide)
    with pytest.raises(RuntimeError, match=f"{name} has a storage of {held} bytes"):
        y.sum().backward()


@pytest.mark.parametrize("transposed", [False, True])
def test_flops_are_the_plain_convolutions_and_a_little_more(transposed):
    x = torch.randn(2, 16, 8, 8, requires_grad=True)
    guide = torch.randn(2, 1, *[15 if transposed else 8] * 2, requires_grad=True)
    name, options = (
        ("ConvTranspose2d", (16, 8, 3, 2, 1)) if transposed else ("Conv2d", (16, 8, 3, 1, 1))
    )

    def count(layer, *inputs):
        with FlopCounterMode(display=False) as counter:
            y = layer(*inputs)
            forward = counter.get_total_flops()
            y.sum().backward()
        return forward, counter.get_total_flops() - forward

    plain = count(getattr(torch.nn, name)(*options), x)
    for ours, theirs in zip(
        count(getattr(pac, f"Pac{name}")(*options), x, guide), plain, strict=True
    ):
        assert 0 < theirs <= ours <= 1.1 * theirs


def test_flops_of_a_program_of_the_first_release():
    program = torch.export.load(DATA / "format-1" / "pullback.pt2").module()
    with FlopCounterMode(display=False) as counter:
        program(*torch.load(DATA / "format-1" / "programs.pt")["pullback"]["inputs"])
    assert counter.get_total_flops() >= 2 * 2 * (2 * 5 * 6) * (2 * 2 * 9)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("imports", ["pacx, torch", "torch, pacx"])
def test_a_traced_model_loads_once_pacx_is_imported(tmp_path, imports):
    layer, x, guide = models.build("shared" if imports == "pacx, torch" else "crf")
    torch.jit.trace(layer, (x, guide)).save(tmp_path / "traced.pt")
    other = torch.randn_like(x)
    torch.save((other, guide, layer(other, guide)), tmp_path / "case.pt")
    program = f"""
        import {imports}
        x, guide, y = torch.load({str(tmp_path / "case.pt")!r})
        found = torch.jit.load({str(tmp_path / "traced.pt")!r})(x, guide)
        print(torch.allclose(found, y), found.requires_grad, type(torch.__loader__).__name__)
    """
    assert run_python(program) == "True True SourceFileLoader"


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_with_two_results_loads(tmp_path):
    layer, x, guide = models.build("conv")
    inputs, file = (x, guide, x[:, :1] > 0), str(tmp_path / "traced.pt")
    layer.requires_grad_(False)
    torch.jit.trace(lambda x, guide, mask: layer(x, guide, mask=mask), inputs).save(file)
    assert_close(torch.jit.load(file)(*inputs), layer(x, guide, mask=inputs[2]))


def test_a_graph_of_make_fx_can_be_differentiated(conv):
    layer, x, guide = conv
    with torch.no_grad():
        graph = make_fx(layer)(x, guide)
    assert_close(*(models.result_and_gradients(f, x, guide) for f in (graph, layer)))


def test_forward_mode_is_told_from_reverse_mode():
    assert not in_forward_mode()
    with forward_ad.dual_level():
        assert in_forward_mode()


def test_vmap_and_batched_gradients_with_no_graph(conv):
    layer, x, guide = conv
    y, stack = layer(x, guide), torch.randn(3, *x.shape, dtype=x.dtype)
    with torch.no_grad():
        mapped = torch.vmap(layer, (0, None))(stack, guide)
        assert_close(mapped, torch.stack([layer(entry, guide) for entry in stack]))
    cotangents = torch.randn(3, *y.shape, dtype=y.dtype)
    one_by_one = [torch.autograd.grad(y, (x, guide), c, retain_graph=True) for c in cotangents]
    found = torch.autograd.grad(y, (x, guide), cotangents, is_grads_batched=True)
    assert_close(found, tuple(map(torch.stack, zip(*one_by_one, strict=True))))
