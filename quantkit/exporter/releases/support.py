"""Hold written nodes against the tables."""

from collections.abc import Iterable

from quantkit.exporter.op_versions import op_version
from quantkit.exporter.releases.faults import FAULTS_BY_OP, Fault
from quantkit.exporter.releases.history import KNOWN, NEWEST, OLDEST, Release, first_to_load
from quantkit.exporter.usage import Usage
from quantkit.ir import Model, Node


def faults_of(node: Node) -> list[Fault]:
    faults = FAULTS_BY_OP.get(node.op)
    if not faults:
        return []
    usage = Usage(node)
    return [fault for fault in faults if fault.applies(usage)]


def objections(node: Node, version: int | None = None) -> dict[Release, str]:
    """Why each release that cannot run the node cannot. By default it has the lowest version."""
    version = version or op_version(node)
    found = {
        release: f"{release} {fault.what}"
        for fault in faults_of(node)
        for release in filter(fault.is_in, KNOWN.values())
    }
    for release in list(KNOWN.values())[: first_to_load(node.op, version).position]:
        found[release] = f"{release} lacks version {version} of the op, which this form takes"
    return found


def objection_from(oldest: Release, node: Node) -> str | None:
    """An app that may have this release may have any later one."""
    found = objections(node)
    return next((found[release] for release in sorted(found) if release >= oldest), None)


def unfit_releases(file: Model) -> dict[Release, tuple[Node, str]]:
    """For a model as it was read, the first node that each release cannot run, and why."""
    found: dict[Release, tuple[Node, str]] = {}
    for node in file.nodes():
        _, declared = node.carried.get("version", (node.op, 1))
        for release, reason in objections(node, max(declared, op_version(node))).items():
            found.setdefault(release, (node, reason))
    return found


def first_after(unfit: Iterable[Release]) -> Release:
    """The oldest release from which on none is unfit."""
    last = max((release.position for release in unfit), default=-1)
    return next((release for release in KNOWN.values() if release.position > last), NEWEST)


def kernels_version(nodes: Iterable[Node]) -> str | None:
    """The TFLite version of the kernels that came later than their op's version says."""
    lacking = (fault for node in nodes for fault in faults_of(node) if fault.is_in(OLDEST))
    first = max((KNOWN[fault.mended] for fault in lacking), default=None)
    return first.tflite_version if first else None
