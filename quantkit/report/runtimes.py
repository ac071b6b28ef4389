"""What the report says of the releases that run a file."""

from typing import Any

from quantkit.execution import LITERT
from quantkit.exporter.releases.faults import SLOW_INT4_DENSE
from quantkit.exporter.releases.history import KNOWN, OLDEST, Release
from quantkit.exporter.releases.support import first_after, unfit_releases
from quantkit.ir import Node
from quantkit.ir.names import joined_names
from quantkit.report import wording
from quantkit.verifier import Verification
from quantkit.verifier.guest import known_cause


def _oldest_release(measured: Verification) -> tuple[Release, str] | None:
    """From which on all are known to run the file, and what is wrong with the one before."""
    if measured.runtime != LITERT:
        return None
    causes = {
        release: f"{wording.shortened(joined_names(node.name)[0], 40)} ({node.op}): {reason}"
        for release, (node, reason) in unfit_releases(measured.quantized_model).items()
    }
    if measured.has_separate_constants:
        causes = dict.fromkeys(list(KNOWN.values())[:-1], "the constants are in a separate file")
    if (run := measured.guest_run) and run.falls_short and (release := run.guest.release):
        causes.setdefault(release, f"it lost accuracy on {run.guest}")
    return first_after(causes), causes[max(causes)] if causes else ""


def runtime_sentences(measured: Verification) -> list[str]:
    if not (found := _oldest_release(measured)):
        return []
    release, cause = found
    sentences = [f"{release} and later are known to run it"]
    if release != OLDEST:
        sentences[0] += f". Not earlier: {cause}"
    slow = [each for each in SLOW_INT4_DENSE if each >= release]
    if slow and any(map(_is_int4_over_patches, measured.quantized_model.nodes())):
        names, flag = " and ".join(map(str, slow)), f"--oldest-runtime {min(slow).name}"
        sentences.append(f"for speed on {names}, use {flag}")
    if run := measured.guest_run:
        known = run.sqnr_db is not None and not measured.synthetic
        figure = f", at {wording.sqnr_text(run.sqnr_db or 0)}" if known else ""
        verb = "run" if measured.sample_count else "loaded"
        sentences.append(f"also {verb} on {run.guest}{figure}")
    return sentences


def _is_int4_over_patches(node: Node) -> bool:
    if node.op != "FULLY_CONNECTED" or len(node.input(0).shape or ()) != 4:
        return False
    return (node.input(0).dtype, node.input(1).dtype) == ("int8", "int4")


def guest_warning(measured: Verification) -> str | None:
    if not (run := measured.guest_run) or not run.falls_short:
        return None
    there, here = (wording.sqnr_text(db or 0) for db in (run.sqnr_db, run.own_sqnr_db))
    return (
        f"On {run.guest} the file reads {there}, against {here} on quantkit's own LiteRT. "
        + known_cause(run.guest, measured.quantized_model)
    )


def runtime_entries(measured: Verification) -> dict[str, Any]:
    found, run = _oldest_release(measured), measured.guest_run
    return {
        "oldest_runtime": found and found[0].name,
        "runtime_python": run
        and {
            "python": run.guest.python,
            "runtime": str(run.guest),
            "sqnr_db": None if measured.synthetic else run.sqnr_db,
        },
    }
