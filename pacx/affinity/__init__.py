"""Affinities: the functions that turn two guide values into a weight. One module for each."""

from pacx.affinity.base import KINDS, Affinity
from pacx.affinity.dot_product import DotProduct
from pacx.affinity.gaussian import Gaussian
from pacx.affinity.inverse_power import InversePower

__all__ = ["KINDS", "Affinity", "DotProduct", "Gaussian", "InversePower"]
