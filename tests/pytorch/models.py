"""One small instance of each kind of layer, with inputs for it."""

import torch

from pacx.adapters import torch as pac

PAIRWISE = [
    {"kernel_size": 3, "compat_type": "4d"},
    {"kernel_size": 3, "compat_type": "2d", "blur": 2, "pairwise_weight": 0.5},
    {"kernel_size": 3, "compat_type": "potts", "spatial_filter": False, "dilation": 2},
]

# Each name's layer, and the spatial sizes of its input and guide.
_KINDS = {
    "conv": (lambda: pac.PacConv2d(2, 3, 3, padding=1), (4, 5), (4, 5)),
    "transposed": (
        lambda: pac.PacConvTranspose2d(2, 3, 3, 2, 1, (1, 0), normalize_kernel=True),
        (2, 3),
        (4, 5),
    ),
    "shared": (
        lambda: pac.PacConv2d(
            2, 2, 3, 2, 1, kernel_type="inv_0.2_-0.7", shared_filters=True, normalize_kernel=True
        ),
        (4, 5),
        (4, 5),
    ),
    "pool": (
        lambda: pac.PacPool2d(3, 1, 1, 1, "inv_0.5_1.5_asym", "full_3", True, out_channels=2),
        (4, 5),
        (4, 5),
    ),
    "signal": (lambda: pac.PacConvTranspose1d(2, 4, 5, 2, 2, groups=2), (4,), (7,)),
    "volume": (
        lambda: pac.PacPool3d(3, 1, 1, smooth_kernel_type="gaussian", normalize_kernel=True),
        (2, 2, 3),
        (2, 2, 3),
    ),
    "crf": (lambda: pac.PacCRF(2, 2, "log_softmax", pairwise_kernels=PAIRWISE), (4, 5), (4, 5)),
    "loose": (lambda: pac.PacCRFLoose(2, 2, pairwise_kernels=PAIRWISE[1]), (4, 5), (4, 5)),
}
KINDS = tuple(_KINDS)
LAYERS = tuple(name for name in KINDS if name not in ("crf", "loose"))


def build(kind, dtype=torch.float64, batch=2):
    """A layer, an input and a guide."""
    make, space, guide_space = _KINDS[kind]
    x, guide = torch.randn(batch, 2, *space), torch.randn(batch, 2, *guide_space) / 2
    return make().to(dtype), x.to(dtype).requires_grad_(), guide.to(dtype).requires_grad_()


def trainable(layer):
    return {name: p for name, p in layer.named_parameters() if p.requires_grad}


def as_function(layer, **options):
    """The layer as a function of its input, guide and trainable parameters; and the latter."""
    parameters = trainable(layer)

    def function(x, guide, *values):
        given = dict(zip(parameters, values, strict=True))
        y = torch.func.functional_call(layer, given, (x, guide), options)
        return y[0] if isinstance(y, tuple) else y

    return function, tuple(parameters.values())


def result_and_gradients(function, *inputs, parameters=()):
    y = function(*inputs)
    weights = torch.linspace(-1, 2, y.numel(), dtype=y.dtype).reshape(y.shape)
    leaves = [leaf for leaf in (*inputs, *parameters) if leaf.requires_grad]
    return y.detach(), *torch.autograd.grad(y, leaves, weights)


def by_name(module):
    return [parameter for _, parameter in sorted(module.named_parameters())]


def assert_same_training(found, expected, *inputs, **tolerances):
    """Two modules give the same result and the same gradients."""
    torch.testing.assert_close(
        result_and_gradients(found, *inputs, parameters=by_name(found)),
        result_and_gradients(expected, *inputs, parameters=by_name(expected)),
        **tolerances,
    )


class UnfoldConv(torch.nn.Module):
    """PAC with a Gaussian and same padding as users write it today, with no pacx in it."""

    def __init__(self, layer):
        super().__init__()
        self.weight = torch.nn.Parameter(layer.weight.detach().clone())
        self.bias = torch.nn.Parameter(layer.bias.detach().clone())

    def forward(self, x, guide):
        size = self.weight.shape[-1]

        def taps(image):
            columns = torch.nn.functional.unfold(image, size, padding=size // 2)
            return columns.reshape(*image.shape[:2], size * size, *image.shape[2:])

        kernel = torch.exp(-((taps(guide) - guide[:, :, None]) ** 2).sum(1, keepdim=True) / 2)
        y = torch.einsum("ncthw,oct->nohw", taps(x) * kernel, self.weight.flatten(2))
        return y + self.bias[:, None, None]
