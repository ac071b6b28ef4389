"""What to call a decoder's distance from float."""

from dataclasses import dataclass

from quantkit.fidelity import Fidelity, Grade

# Under these KL divergences, in nats, a file is poor, fair and good.
_BARS = (1.0, 0.3, 0.1)
# Fewer can show that a file is bad, but not that it is usable.
FEWEST_TOKENS = 64


@dataclass(frozen=True)
class TextFidelity(Fidelity):
    """Of the logits that follow each scored token. If any is not finite, there are no figures."""

    perplexity: float | None = None
    float_perplexity: float | None = None

    @property
    def grade(self) -> Grade:
        return grade_of(self.kl_interval[1] if self.kl_interval else self.kl)

    @property
    def is_in_doubt(self) -> bool:
        return grade_of(self.kl) > max(self.grade, Grade.POOR)


def grade_of(kl: float | None) -> Grade:
    return Grade.RUINED if kl is None else Grade(sum(kl < bar for bar in _BARS))
