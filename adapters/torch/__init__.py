"""PyTorch layers and functions, with pacnet's names, arguments and checkpoints."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        'pacx.adapters.torch needs PyTorch: run pip install ".[torch]" in a clone of pacx',
        name="torch",
    )

from pacx.adapters.torch.crf import PacCRF, PacCRFLoose
from pacx.adapters.torch.features import create_position_feats, create_YXRGB
from pacx.adapters.torch.functional import (
    nd2col,
    pacconv2d,
    pacconv_transpose2d,
    packernel2d,
    pacpool2d,
)
from pacx.adapters.torch.layers import (
    PacConv1d,
    PacConv2d,
    PacConv3d,
    PacConvTranspose1d,
    PacConvTranspose2d,
    PacConvTranspose3d,
    PacPool1d,
    PacPool2d,
    PacPool3d,
)

__all__ = [
    "PacCRF",
    "PacCRFLoose",
    "PacConv1d",
    "PacConv2d",
    "PacConv3d",
    "PacConvTranspose1d",
    "PacConvTranspose2d",
    "PacConvTranspose3d",
    "PacPool1d",
    "PacPool2d",
    "PacPool3d",
    "create_YXRGB",
    "create_position_feats",
    "nd2col",
    "pacconv2d",
    "pacconv_transpose2d",
    "packernel2d",
    "pacpool2d",
]
