"""What people do to a model while they train and serve it."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint

import pacx
from pacx.adapters import torch as pac
from pacx.testing import assert_matches_reference
from tests.pytorch import models

HALVES = [torch.float16, torch.bfloat16]


def losses_of_training(first, second, steps=40):
    generator = torch.Generator().manual_seed(1)
    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], lr=0.02)
    losses = []
    for _ in range(steps):
        clean = torch.randn(4, 1, 3, 3, generator=generator).repeat_interleave(4, 2)
        clean = clean.repeat_interleave(4, 3)
        noisy = clean + torch.randn(clean.shape, generator=generator) / 2
        loss = (second(first(noisy, 3 * clean).tanh(), 3 * clean) - clean).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_losses_fall_together_with_plain_unfold():
    layers = pac.PacConv2d(1, 4, 5, padding=2), pac.PacConv2d(4, 1, 3, padding=1)
    expected = losses_of_training(*map(models.UnfoldConv, layers))
    found = losses_of_training(*layers)
    assert found == pytest.approx(expected, rel=1e-3)
    assert found[-1] < found[0] / 4


@pytest.mark.parametrize("dtype", HALVES)
def test_autocast_casts_input_and_weight_but_never_the_guide(dtype):
    layer, x, guide = models.build("conv", torch.float32)
    far = guide + 3000  # no half type tells these values apart
    with torch.autocast("cpu", dtype):
        y, (kernel, _) = layer(x, far), layer.compute_kernel(far)
        assert torch.equal(layer(x, None, kernel), y)
        assert torch.equal(pacx.conv(x, far, layer.weight, layer.bias, padding=1), y)
        assert pacx.pool(x, far, 3).dtype == torch.float32
        assert layer(x.double(), far).dtype == torch.float64
    assert torch.equal(kernel, layer.compute_kernel(far)[0])
    assert y.dtype == dtype
    assert torch.equal(
        y, pacx.conv(x.to(dtype), far, layer.weight.to(dtype), layer.bias, padding=1)
    )


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", models.KINDS)
def test_autocast_with_a_gradient_scaler(kind, dtype):
    layer, x, guide = models.build(kind, torch.float32)
    leaves = [x, guide, *models.trainable(layer).values()]
    expected = torch.autograd.grad(layer(x, guide).square().mean(), leaves)
    optimizer, scaler = torch.optim.SGD(leaves, lr=0), torch.amp.GradScaler("cpu", init_scale=64)
    with torch.autocast("cpu", dtype):
        loss = layer(x, guide).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    for leaf, truth in zip(leaves, expected, strict=True):
        allowed = 8 * torch.finfo(dtype).eps * truth.abs().max().item()
        assert_close(leaf.grad, truth, rtol=0, atol=allowed)


def test_the_scaler_sees_an_overflow():
    layer, x, guide = models.build("conv", torch.float32)
    before, scaler = layer.weight.clone(), torch.amp.GradScaler("cpu", init_scale=2.0**15)
    with torch.autocast("cpu", torch.float16):
        loss = layer(x.abs(), guide).float().sum()
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD(layer.parameters(), lr=1))
    scaler.update()
    assert scaler.get_scale() == 2.0**14
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_input_with_float32_parameters_and_a_boolean_mask(dtype):
    layer, x, guide = models.build("conv", torch.float32)
    x, mask = x.detach().to(dtype).requires_grad_(), torch.rand(2, 1, 4, 5) > 0.3
    y, _ = layer(x, guide, mask=mask)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    slope.sum().backward()
    assert (y.dtype, slope.dtype, guide.grad.dtype) == (dtype, dtype, torch.float32)
    assert_close(y, layer(x.float(), guide, mask=mask)[0].to(dtype))


def test_a_volume_down_and_up_under_autocast():
    down, up = pac.PacConv3d(2, 3, 3, 2, 1), pac.PacConvTranspose3d(3, 2, 3, 2, 1, (1, 0, 1))
    x, guide = torch.randn(1, 2, 4, 5, 6), torch.randn(1, 3, 4, 5, 6) / 2
    with torch.autocast("cpu", torch.float16):
        y = up(down(x, guide), guide)
    assert_close(y, up(down(x, guide), guide).half(), rtol=0, atol=2e-3)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_nested_checkpoints(inner, outer, autocast):
    crf, x, guide = models.build("crf", torch.float32)
    conv = pac.PacConv2d(2, 2, 3, padding=1)
    leaves = x, guide, *conv.parameters(), *models.trainable(crf).values()

    def gradients(wrap):
        def block(x, guide):
            return crf(wrap(conv, x, guide, use_reentrant=inner).float(), guide)

        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = wrap(block, x, guide, use_reentrant=outer).square().sum()
        for leaf in leaves:
            leaf.grad = None
        loss.backward()
        return [leaf.grad for leaf in leaves]

    assert_close(gradients(checkpoint), gradients(lambda f, *inputs, use_reentrant: f(*inputs)))


def test_second_derivatives_through_a_checkpoint():
    layer, x, guide = models.build("conv")
    function = partial(checkpoint, layer, use_reentrant=False)
    assert torch.autograd.gradgradcheck(function, (x, guide), fast_mode=True)


@pytest.mark.parametrize("policy", ["MUST_SAVE", "PREFER_RECOMPUTE"])
def test_selective_checkpoint(policy):
    layer, x, guide = models.build("conv")
    contexts = partial(
        checkpointing.create_selective_checkpoint_contexts,
        lambda *_, **__: checkpointing.CheckpointPolicy[policy],
    )

    def block(x, guide):
        return layer(x, guide).sin()

    wrapped = partial(checkpoint, block, use_reentrant=False, context_fn=contexts)
    assert_close(
        models.result_and_gradients(wrapped, x, guide), models.result_and_gradients(block, x, guide)
    )


@pytest.mark.parametrize("kind", [kind for kind in models.KINDS if kind != "signal"])
def test_channels_last_in_gives_channels_last_out(kind):
    layer, x, guide = models.build(kind)
    layout = torch.channels_last_3d if x.ndim == 5 else torch.channels_last
    expected = models.result_and_gradients(layer, x, guide)
    x, guide = (tensor.contiguous(memory_format=layout) for tensor in (x, guide))
    found = models.result_and_gradients(layer.to(memory_format=layout), x, guide)
    assert_close(found, expected)
    assert found[0].is_contiguous(memory_format=layout)


def test_channels_last_slices_count_as_channels_last():
    x = torch.randn(2, 4, 6, 6).to(memory_format=torch.channels_last)
    for channels in (1, 2):
        y = pac.PacConv2d(channels, 3, 3)(x[:, :channels], x)
        assert y.is_contiguous(memory_format=torch.channels_last)


def test_strided_operands_and_gradients():
    layer = pac.PacConv2d(2, 3, 3, padding=1).double()
    x = torch.randn(1, 2, 8, 8, dtype=torch.complex128).conj().imag.requires_grad_()
    guide = torch.randn(1, 6, 8, 8).double()[:, 1::2].requires_grad_()
    kernel = torch.rand(1, 1, 3, 3, 16, 16).double()[..., ::2, ::2].requires_grad_()
    assert x.is_neg()

    def run(x, guide, kernel):
        first, second = layer(x, guide), layer(x, None, kernel)
        return (
            first,
            second,
            torch.autograd.grad(first.sum(), (x, guide)),
            torch.autograd.grad(second, (x, kernel), second.detach().permute(0, 1, 3, 2)),
        )

    copies = [t.detach().resolve_neg().contiguous().requires_grad_() for t in (x, guide, kernel)]
    assert_close(run(x, guide, kernel), run(*copies))


def test_train_at_one_size_and_evaluate_at_another():
    layer = pac.PacConv2d(4, 4, 3, stride=2, padding=1)
    layer(torch.randn(2, 4, 8, 8), torch.randn(2, 3, 8, 8)).sum().backward()
    x, guide = torch.randn(1, 4, 7, 9), torch.randn(1, 3, 7, 9)
    assert_close(layer.eval()(x, guide), models.UnfoldConv(layer)(x, guide)[..., ::2, ::2])


@pytest.mark.parametrize("kind", models.KINDS)
def test_inference_mode_copies_and_pickles(kind):
    layer, x, guide = models.build(kind)
    expected = layer(x, guide)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x, guide), expected)
    with torch.inference_mode():
        assert torch.equal(layer(x.clone(), guide.clone()), expected)


@pytest.mark.parametrize("kind", models.KINDS)
def test_deterministic_mode(kind):
    layer, x, guide = models.build(kind, torch.float32)
    run = partial(models.result_and_gradients, layer, x, guide)
    expected = run(parameters=layer.parameters())
    torch.use_deterministic_algorithms(True)  # this also fills new tensors with NaN
    try:
        assert_close(run(parameters=layer.parameters()), expected, rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("changed", ["x", "guide", "mask", "weight"])
def test_an_input_changed_in_place_before_backward(changed):
    layer, x, guide = models.build("conv")
    operands = {"x": x, "guide": guide, "mask": torch.ones(2, 1, 4, 5), "weight": layer.weight}
    y, _ = layer(x, guide, mask=operands["mask"])
    with torch.no_grad():
        operands[changed].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("needed", ["x", "guide", "weight", "bias"])
def test_one_launch_each_way_with_no_copy_and_only_the_needed_gradient(needed, launches):
    layer = pac.PacConv2d(2, 3, 3, backend="reference").requires_grad_(False)
    x, guide = torch.randn(2, 1, 2, 5, 5)
    operands = {"x": x.clone(), "guide": guide.clone(), "weight": layer.weight, "bias": layer.bias}
    operands[needed].requires_grad_()
    y = layer(operands["x"], operands["guide"])
    y.sum().backward()
    forward, backward = launches
    addresses = {name: tensor.data_ptr() for name, tensor in operands.items()}
    assert {name: buffer.address for name, buffer in forward.inputs.items()} == addresses
    assert forward.outputs["y"].address == y.data_ptr()
    assert list(backward.outputs) == [needed]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_repeated_calls_that_differ_only_in_layout(dtype):
    layer, mask = pac.PacConv2d(2, 3, 3, padding=1), torch.rand(2, 1, 5, 5)
    views = [
        lambda image: image,
        lambda image: image.mT,
        lambda image: image.contiguous(memory_format=torch.channels_last),
        lambda image: torch.complex(image, image).imag,
        lambda image: torch.complex(image, image).conj().imag,
    ]
    for view in 2 * views:
        x, guide = view(torch.randn(2, 2, 5, 5)).to(dtype), view(torch.randn(2, 3, 5, 5))
        for options in ({}, {"return_mask": True}, {"return_mask": True, "mask": mask}):
            assert_matches_reference(pacx.conv, x, guide, layer.weight, padding=1, **options)


def test_a_mask_gets_no_gradient():
    layer, x, guide = models.build("conv")
    mask = torch.rand(2, 1, 4, 5, requires_grad=True)
    y, valid = layer(x, guide, mask=mask)
    y.sum().backward()
    assert (mask.grad, valid.requires_grad) == (None, False)


def test_only_the_inputs_are_saved_and_nothing_under_no_grad():
    layer, x, guide = models.build("conv")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        with torch.no_grad():
            assert layer(x, guide).grad_fn is None
        assert not saved
        layer(x, guide)
    assert {t.data_ptr() for t in saved} == {t.data_ptr() for t in (x, guide, *layer.parameters())}


def test_backward_uses_forwards_backend(launches):
    layer, x, guide = models.build("conv")
    with pacx.use_backend("reference"):
        y = layer(x, guide)
    with pacx.use_backend("numba_cpu"):
        y.sum().backward()
    assert [launch.step for launch in launches] == ["forward", "backward"]


def test_one_layer_from_eight_threads():
    layer, x, guide = models.build("conv")

    def run(scale):
        return models.result_and_gradients(layer, x * scale, guide, parameters=[layer.weight])

    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(run, range(64)))
    assert_close(found, [run(scale) for scale in range(64)], rtol=0, atol=0)


def test_ten_thousand_steps_leave_nothing_behind():
    layer, x, guide = models.build("conv", torch.float32, batch=1)

    def objects_after(steps):
        for _ in range(steps):
            layer(x, guide).sum().backward()
            layer.weight.data.sub_(layer.weight.grad, alpha=1e-6)
            layer.zero_grad()
        return len(gc.get_objects())

    # With the collector off, even a cycle that holds a tensor until the next collection counts.
    gc.disable()
    try:
        before = objects_after(100)
        assert objects_after(10_000) - before < 100
    finally:
        gc.enable()
