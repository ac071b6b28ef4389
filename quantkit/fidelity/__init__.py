"""How close a model's outputs are to the float model's."""

from quantkit.fidelity.decibels import LIMIT_DB, decibels, energy
from quantkit.fidelity.grades import Fidelity, Grade
from quantkit.fidelity.tally import Tally

__all__ = ["LIMIT_DB", "Fidelity", "Grade", "Tally", "decibels", "energy"]
