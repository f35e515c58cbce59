"""Makes Numba's two CUDA packages hand the driver their linked PTX, in place of its machine code.

Each is changed only when the program imports it, so its own imports keep their order.
"""

import importlib.abc
import importlib.util
import sys


def _numba_cuda(module):
    from cuda.core import ObjectCode

    def complete(linker):
        if linker.lto:
            return ObjectCode.from_ptx(linker.get_linked_ptx())
        (ptx,) = linker._object_codes
        linker._info_log, linker._complete = "", True
        return ptx

    module._Linker.complete = complete


def _numba_cuda_mlir(module):
    def optimize(result, real=module.optimize):
        real(result)
        result.metadata["cubin"] = module.get_ptx(result).encode() + b"\0"

    module.optimize = optimize


CHANGES = {
    "numba.cuda.cudadrv.driver": _numba_cuda,
    "numba_cuda_mlir.mlir_optimization": _numba_cuda_mlir,
}


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        change = CHANGES.pop(name, None)
        spec = change and importlib.util.find_spec(name)
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), change(module))
        return spec


def install():
    sys.meta_path.insert(0, _Finder())
