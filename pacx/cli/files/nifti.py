"""NIfTI 1 and 2 in a single file, through nibabel.

Its axes run x, y, z, time and then any vector's. Here they come in the opposite order, as in TIFF,
with the vector's last.
"""

from __future__ import annotations

import gzip
from collections.abc import Sequence
from math import isfinite, nan, prod
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from pacx.cli.files.picture import Picture, Refusal, check_size

_METRES = {"meter": 1.0, "mm": 1e-3, "micron": 1e-6}
_LONGEST_AXIS_OF_VERSION_1 = 2**15 - 1
_LABEL_INTENT = 1002
_REVERSED = (3, 2, 1, 0, 4)  # from the file's order of axes to ours, or back


class Header(NamedTuple):
    fields: Any  # nibabel's

    @property
    def unit(self) -> float:
        return _METRES.get(self.fields.get_xyzt_units()[0], _METRES["mm"])

    def grid(self) -> tuple[str, Any] | None:
        """As `geotiff.Tags.grid`, in metres."""
        if not (self.fields["sform_code"] or self.fields["qform_code"]):
            return None
        affine = self.fields.get_best_affine()
        affine[:, 3] -= affine[:, :3].sum(axis=1) / 2  # indices count from a voxel's centre
        return "NIfTI", np.diag([*[self.unit] * 3, 1]) @ affine

    def place(self) -> Header:
        """Without what describes the values."""
        fields = self.fields.copy()
        fields.set_data_dtype(np.uint8)
        fields.set_intent("none")
        fields["cal_min"] = fields["cal_max"] = 0
        return Header(fields)

    def along_xyzt(self, numbers: Sequence[Any]) -> list[Any]:
        """Numbers for a picture's last axes, put at the file's x, y, z and time. The rest are 1.

        The file's axes stay what they were, whichever of them `--ndim` counts as space.
        """
        lengths = (*self.fields.get_data_shape(), 1, 1, 1)[:4]
        given = iter(numbers[::-1])
        return [next(given, 1) if axis < 2 or n > 1 else 1 for axis, n in enumerate(lengths)]

    def enlarged(self, ratios: Sequence[float]) -> Header:
        """For smaller voxels in the same part of space. `ratios` has the slowest axis first."""
        steps = 1 / np.array(self.along_xyzt(ratios))
        to_old = np.diag([*steps[:3], 1])
        to_old[:3, 3] = (steps[:3] - 1) / 2  # indices count from a voxel's centre
        fields = self.fields.copy()
        fields["pixdim"][1:5] *= steps
        for form in ("qform", "sform"):
            affine, code = getattr(self.fields, f"get_{form}")(coded=True)
            if code:
                getattr(fields, f"set_{form}")(affine @ to_old, int(code))
        return self._replace(fields=fields)


def read(file: BinaryIO, max_pixels: int) -> Picture:
    import nibabel

    is_packed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    stream: Any = gzip.GzipFile(fileobj=file) if is_packed else file
    start = stream.read(348)
    if start[344:347] == b"ni1" or start[4:7] == b"ni2":
        raise Refusal("the header of a NIfTI pair; convert the pair to one .nii file")
    if start[344:347] != b"n+1" and start[4:7] != b"n+2":
        raise Refusal("compressed by gzip, and not NIfTI; unpack it first")
    stream.seek(0)
    version = nibabel.Nifti2Image if start[4:7] == b"n+2" else nibabel.Nifti1Image
    image = version.from_stream(stream)
    (width, height, depth, times), vector = (*image.shape, 1, 1, 1)[:4], prod(image.shape[4:])
    sizes = [*[times] * (times > 1), *[depth] * (depth > 1), height, width]
    check_size(sizes, vector, max_pixels)
    stored = np.array(image.dataobj.get_unscaled())
    stream.read()  # gzip checks its sum at the end
    bands = stored.dtype.names or ()
    samples = stored.reshape(width, height, depth, times, vector, order="F").transpose(_REVERSED)
    samples = structured_to_unstructured(samples) if bands else samples
    ndim = 2 + (depth > 1)
    picture = Picture.from_samples(samples.reshape(*sizes, -1), "A" in bands, ndim, int(times > 1))
    header, scaling = Header(image.header), (float(image.dataobj.slope), float(image.dataobj.inter))
    steps = [abs(float(step)) * header.unit or nan for step in image.header["pixdim"][ndim:0:-1]]
    return picture.with_metadata(
        nifti=header,
        spacing=tuple(steps),
        scaling=None if scaling == (1, 0) else scaling,
        holds="labels" if image.header["intent_code"] == _LABEL_INTENT else None,
        is_timed=times > 1,
    )


def write(file: BinaryIO, picture: Picture, packed: bool = False) -> None:
    import nibabel

    header, space = picture.metadata.nifti, picture.space
    old: Any = None if header is None else header.fields
    bands = () if old is None else old.get_data_dtype().names or ()
    samples = picture.samples() if "A" in bands else picture.pixels()
    if header is None:
        samples = samples.reshape(-1, *[1, *space][-3:], samples.shape[-1])
    else:
        samples = samples.reshape(*header.along_xyzt(picture.frames + space)[::-1], -1)
    if len(bands) == samples.shape[-1] and samples.dtype == np.uint8:
        samples = np.ascontiguousarray(samples).view(old.get_data_dtype())
    stored = samples.transpose(_REVERSED)
    rank = max([len(space), *[axis + 1 for axis, size in enumerate(stored.shape) if size > 1]])
    shape = stored.shape[:rank]
    if old is not None and prod(old.get_data_shape()[3:]) == prod(shape[3:]):
        shape = (*stored.shape[:3], *old.get_data_shape()[3:])[: max(rank, old["dim"][0])]
    is_wide = isinstance(old, nibabel.Nifti2Header) or max(shape) > _LONGEST_AXIS_OF_VERSION_1
    kind = nibabel.Nifti2Image if is_wide else nibabel.Nifti1Image
    affine = _plain_affine(picture) if old is None else None
    image = kind(stored.reshape(shape, order="F"), affine, old, dtype=stored.dtype)
    image.header.set_slope_inter(*picture.metadata.scaling or (1.0, 0.0))
    if old is None:
        image.header.set_xyzt_units("mm" if picture.metadata.spacing else None)
    if packed:
        with gzip.GzipFile("", "wb", 1, file, mtime=0) as stream:
            image.to_stream(stream)
    else:
        image.to_stream(file)


def _plain_affine(picture: Picture) -> Any:
    steps = [step / _METRES["mm"] for step in (picture.metadata.spacing or ())[::-1]]
    return np.diag([step if isfinite(step) else 1 for step in [*steps, 1, 1, 1, 1][:4]])


def cannot_hold(picture: Picture) -> str:
    if picture.values.dtype.name in ("bool", "float16"):
        return f"{picture.values.dtype.name} values"
    if picture.frame_axes > 1 and picture.metadata.nifti is None:
        return "more than one axis of frames"
    return "transparency" if picture.is_transparent and picture.metadata.nifti is None else ""


def keeps(picture: Picture) -> list[str]:
    is_one_scaling = all(np.ndim(number) == 0 for number in picture.metadata.scaling or ())
    return ["nifti", "spacing", "scaling"] if is_one_scaling else ["nifti", "spacing"]
