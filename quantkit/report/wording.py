"""Verdicts, figures and names as people read them."""

from collections.abc import Sequence

from quantkit.escaping import printable
from quantkit.fidelity import LIMIT_DB, Fidelity, Grade
from quantkit.lists import first_few

NOT_MEASURED = "not measured"
HEADLINES = {
    Grade.GOOD: "The quantized model closely follows the float one.",
    Grade.FAIR: "The quantized model differs noticeably from float. Check it on your own metric.",
    Grade.POOR: "The quantized model has lost much of the float one's accuracy.",
    Grade.RUINED: "The quantized model is ruined. Do not ship it.",
}
# Below this, a KL divergence has no digits worth showing.
LEAST_KL = 0.0001


def shortened(name: str, width: int = 60) -> str:
    half = (width - 3) // 2
    return name if len(name) <= width else f"{name[:half]}...{name[-half:]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: list[str], most: int = 3) -> str:
    return first_few(map(shortened, names), most)


def size_text(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= 0.9995 * scale:
            return f"{size / scale:.3g} {unit}"
    return f"{size:.0f} B"


def latency_text(ms: float | None) -> str:
    if ms is None:
        return "not measured"
    return f"{ms:,.0f} ms" if ms >= 100 else f"{ms:.3g} ms"


def change_text(before: float | None, after: float | None, less: str, more: str) -> str:
    if not before or not after:
        return ""
    factor = max(before, after) / min(before, after)
    return (
        "about the same" if factor < 1.05 else f"{factor:.1f}x {less if after < before else more}"
    )


def size_texts(before: int, after: int) -> list[str]:
    """Both sizes, and the change between them."""
    return [size_text(before), size_text(after), change_text(before, after, "smaller", "larger")]


def sqnr_text(db: float) -> str:
    return "exact" if db >= LIMIT_DB else f"{round(db, 1) + 0.0:.1f} dB"


def kl_text(kl: float) -> str:
    return f"KL {kl:.2g}" if kl >= LEAST_KL else f"KL < {LEAST_KL}"


def figures(part: Fidelity) -> list[str]:
    found = [] if part.sqnr_db is None else [sqnr_text(part.sqnr_db)]
    if part.sqnr_interval_db and part.sqnr_interval_db[0] < LIMIT_DB:
        found[0] += " ({:.1f} to {:.1f})".format(*part.sqnr_interval_db)
    if part.agreement is not None:
        what = "equal" if part.kind == "indices" else "top-1 agreement"
        found.append(f"{part.agreement:.1%} {what}")
        if part.kind == "indices" and part.agreement_interval:
            found[-1] += " ({:.1%} to {:.1%})".format(*part.agreement_interval)
    if part.kl is not None:
        found.append(kl_text(part.kl))
    for what, db in (("worst column", part.columns_db), ("extremes", part.extremes_db)):
        found += [] if db is None or db >= LIMIT_DB else [f"{what} {sqnr_text(db)}"]
    return found


def table(rows: Sequence[Sequence[str]], gap: str = "  ", indent: str = "") -> list[str]:
    """Lines with their columns aligned. No cell is wrapped or cut, so names can be pasted."""
    rows = [[printable(cell) for cell in row] for row in rows]
    columns = range(max(map(len, rows), default=0))
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in columns]
    return [(indent + gap.join(map(str.ljust, row, widths))).rstrip() for row in rows]
