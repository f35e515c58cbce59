"""From a call's shapes to its schedule: which kernels run, on what grids, with what arguments."""
