"""The benchmark behind `pacx bench`. Every figure is a ratio of times taken in one run."""
