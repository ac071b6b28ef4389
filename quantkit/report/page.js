// The page, from top to bottom.

const runtimeName = (report) => (report.runtime === "micro" ? "TFLite Micro" : "LiteRT");

function fidelityCard({ words, verdict, fidelity }) {
  const title = el("h3", "Fidelity to float");
  if (!words.worst_part) {
    return el("section.card.stat", title, el("div.figure", el("b", "Not measured")), el("p.soft", `Ran on ${words.basis}.`));
  }
  const [name, first, ...others] = words.worst_part;
  return el("section.card.stat", title,
    el(`div.figure.${verdict}`, el("b", first), figureList(others)),
    el("p.soft", fidelity.length > 1 ? `Worst of ${fidelity.length} parts, ` : "Output ", el("span.name", name), `, on ${words.basis}.`));
}

function culpritsCard(report, open) {
  const entry = (layer) =>
    el("div.culprit", el("b", percentText(layer.error.share)),
      el("div", layerLink(layer, open), " ", el("span.soft", layer.op.toLowerCase())),
      el("p.soft", layer.error.explanation));
  const worst = report.worst_layers.map((name) => report.layers.find((layer) => layer.name === name));
  return worst.length > 0 && card("culprits", "Where the error comes from", worst.map(entry));
}

function errorCard(report, open) {
  const layers = report.layers.filter((layer) => layer.error);
  const key = legend([["inherited", "inherited"], ["added", "added by the layer"], ["accent", "together"]]);
  return layers.length > 0 && el("section.card", { id: "errors" },
    el("div.heading", el("h2", "Error along the network"), key), errorChart(layers, open),
    el("p.soft", `SQNR of each layer's output on ${report.words.analysis_basis}; taller is worse. Point at a layer or use the arrow keys to mark it; click or press Enter to open its row.`));
}

function outputsCard({ fidelity, words }) {
  const entry = ([name, ...figures], i) =>
    el("li", el("span", el(`span.chip.${fidelity[i].grade}`, fidelity[i].grade), " ", el("span.name", name)), " ", figureList(figures));
  return fidelity.length > 0 && card("outputs", "Outputs, part by part", el("ul.entries", words.parts.map(entry)));
}

function interfaceCard(report) {
  const several = new Set(report.io.map((port) => port.signature)).size > 1;
  const entry = (port) => el("li",
    el("span", el("span.soft", `${port.role} `), el("span.name", several ? `${port.signature}/${port.name}` : port.name)), " ",
    figureList([
      `${port.dtype} [${(port.shape ?? []).map((size) => (size < 0 ? "?" : size)).join(", ")}]`,
      port.scale != null && `scale ${+port.scale.toPrecision(9)}`,
      port.zero_point != null && `zero point ${port.zero_point}`,
    ]));
  const { npu, arena_bytes: arena } = report;
  return card("interface", "Using the file",
    el("ul.entries", report.io.map(entry)),
    facts([
      ["Runtime", report.words.runtimes],
      ["Arena", arena != null && `${countText(arena)} bytes, on this host's TFLite Micro`],
      ["NPU", npu && `${npu.ops} ops on ${npu.accelerator}, ${npu.cpu_ops.length || "none"} on the CPU; arena about ${bytesText(npu.arena_bytes)}`],
    ]));
}

function showReport(report) {
  report.layers.forEach((layer, index) => Object.assign(layer, { index, clipped: report.words.clipped[index] }));
  const { words } = report;
  const [table, open] = layerTable(report);
  fill(document.getElementById("report"), {}, [
    pageHeader(report),
    verdictCard(report),
    el("div.stats",
      costCard("Size", report.float_size, report.size, words.size),
      words.gpu ? el("section.card.stat", el("h3", "GPU"), el("p.soft", `On this host ${words.gpu}.`)) :
        costCard(`Latency on this host (${runtimeName(report)}, 1 thread)`, report.float_latency_ms, report.latency_ms, words.latency),
      fidelityCard(report)),
    el("div.columns", culpritsCard(report, open), nextCard(report.next_step)),
    listCard("warnings", "Warnings", words.warnings),
    budgetCard(report),
    errorCard(report, open),
    el("div.columns", bytesCard(report, open), el("div.stack", outputsCard(report), interfaceCard(report))),
    listCard("notes", "Notes", report.notes),
    table,
    el("p.soft", `Verification took at most ${bytesText(report.verification_peak_memory)} of memory, in a process of its own.`),
  ]);
}

showReport(JSON.parse(document.getElementById("data").textContent));
