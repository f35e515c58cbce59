"""Which tests a run takes, and in what order."""


def deselect(config, items, marker):
    """Leaves out the tests that have this marker. Unlike skips, they are not listed as results."""
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
    items[:] = [item for item in items if not item.get_closest_marker(marker)]
