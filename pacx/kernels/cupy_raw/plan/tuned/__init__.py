"""The planners of the tuned kernels. Each defines a `Variant`, which `choice` lists."""
