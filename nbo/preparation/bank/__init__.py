"""A simulated retail bank, whose true propensities are known."""

from nbo.preparation.bank.bank import Bank
from nbo.preparation.bank.columns import ID, INPUTS, LABELS, MONTH
from nbo.preparation.bank.demand import PRODUCTS

__all__ = ["ID", "INPUTS", "LABELS", "MONTH", "PRODUCTS", "Bank"]
