import pytest

from quantkit.plan import Layer, Plan, Scores, TradeOff
from quantkit.precision import FLOAT, INT8
from quantkit.report import build_report
from quantkit.targets import target_named
from quantkit.verifier import verify
from quantkit.working.request import Request
from tests.verifier.models import chain, min_max, samples, save

HOSTILE = '</script><img src=x onerror="window.hacked=1">\x1b[2J\u202e$title'


@pytest.fixture(scope="session")
def measure(tmp_path_factory):
    def run(model, ranges=None):
        data = samples(model)
        return verify(model, save(min_max(model, data, ranges), tmp_path_factory.mktemp("q")), data)

    return run


@pytest.fixture(scope="session")
def good(measure):
    return measure(chain())


@pytest.fixture(scope="session")
def clipped(measure):
    """Ruined by one layer, whose name is out to do harm."""
    return measure(chain(("first", HOSTILE, "third", "y")), {HOSTILE: (-0.2, 0.2)})


def planned(verification, request=None, **options):
    """The report of a `quantize` run that kept the layer "third" in float."""
    model = verification.float_model
    layers = {n: Layer(n.name, n.op, INT8, methods=["bias correction"]) for n in model.nodes()}
    layers[model.graphs[0].nodes[2]] = Layer("third", "FULLY_CONNECTED", FLOAT, "rule 1 says so")
    tried = [
        TradeOff(900, 0.5, False, Scores(12.0)),
        TradeOff(1500, 0.7, True, Scores(31.0), Scores(30.0), chosen=True),
    ]
    plan = Plan(model, layers, notes=["A note."], warnings=["A warning."], trade_offs=tried)
    request = request or Request(INT8, target_named("cpu"))
    return build_report(verification, plan=plan, request=request, **options)
