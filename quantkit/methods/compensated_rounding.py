"""Pass each weight's rounding error on to the others, for the least error on real activations."""

from quantkit.mathematics.compensation import round_compensating
from quantkit.methods.method import Method, Price

COMPENSATED_ROUNDING = Method(
    "compensated-rounding", Price.SLOW_TO_PLAN, fit_weights=round_compensating
)
