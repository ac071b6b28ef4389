// The page, from top to bottom.

const card = (id, title, ...content) => el("section.card", { id }, el("h2", title), content);
const runtimeName = (report) => (report.runtime === "micro" ? "TFLite Micro" : "LiteRT");

function pageHeader({ words, recipe, target }) {
  return el("header", el("h1", words.title), el("span.chip.usual", recipe), target && el("span.chip", target),
    el("span.soft", "quantkit report"));
}

function costCard(title, before, after, [beforeText, afterText, change]) {
  const most = Math.max(before, after);
  return el("section.card.stat", el("h3", title), el("div.figure", el("b", afterText), el("span.soft", change)),
    el("div.bars",
      el("span", "float"), bar(before / most || 0, "before"), el("span", beforeText),
      el("span", "quantized"), bar(after / most || 0), el("span", afterText)));
}

function fidelityCard({ words, verdict, fidelity }) {
  const title = el("h3", "Fidelity to float");
  if (!words.worst_part) {
    return el("section.card.stat", title, el("div.figure", el("b", "Not measured")), el("p.soft", `Ran on ${words.basis}.`));
  }
  const [name, first, ...others] = words.worst_part;
  return el("section.card.stat", title,
    el(`div.figure.${verdict}`, el("b", first), el("span.soft", others[0])),
    el("p.soft", fidelity.length > 1 ? `Worst of ${fidelity.length} parts, ` : "Output ", el("span.name", name), `, on ${words.basis}.`));
}

function toPaste(text) {
  const content = el("pre");
  // A box for each word keeps a line from breaking inside "--data".
  const pieces = text.trimEnd().split(/([ \n])/);
  content.append(...pieces.map((piece, i) => (i % 2 ? piece : el("span", piece))));
  const copy = async ({ target }) => {
    getSelection().selectAllChildren(content);
    // A page opened from a file, or in a frame, may have no access to the clipboard's newer API.
    const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    target.textContent = copied || document.execCommand("copy") ? "Copied" : "Selected";
  };
  return el("div.paste", content, el("button.plain", { onclick: copy }, "Copy"));
}

function nextCard({ text, command, recipe_file }) {
  return card("next", "Next thing to try", el("p", text), [recipe_file, command].filter(Boolean).map(toPaste));
}

function culpritsCard(report, open) {
  const entry = (layer) =>
    el("div.culprit", el("b", percentText(layer.error.share)),
      el("div", el("button.link.name", { onclick: () => open(layer) }, layer.label), " ", el("span.soft", layer.op.toLowerCase())),
      el("p.soft", layer.error.explanation));
  const worst = report.worst_layers.map((name) => report.layers.find((layer) => layer.name === name));
  return worst.length > 0 && card("culprits", "Where the error comes from", worst.map(entry));
}

function errorCard(report, open) {
  const layers = report.layers.filter((layer) => layer.error);
  const key = legend([["inherited", "inherited"], ["added", "added by the layer"], ["accent", "together"]]);
  return layers.length > 0 && el("section.card", { id: "errors" },
    el("div.heading", el("h2", "Error along the network"), key), errorChart(layers, open),
    el("p.soft", `SQNR of each layer's output on ${report.words.analysis_basis}; taller is worse. Click a layer to open its row.`));
}

function bytesCard(report, open) {
  const kinds = Object.entries(report.bytes).map(([kind, size], i) => ({ kind, size, colour: `kind-${Math.min(i, 5)}` }));
  const heaviest = report.layers.filter((layer) => layer.bytes).sort((a, b) => b.bytes - a.bytes).slice(0, 6);
  const line = (layer) => [
    el("button.link.name", { onclick: () => open(layer) }, layer.label),
    bar(layer.bytes / heaviest[0].bytes), el("span", bytesText(layer.bytes)),
  ];
  return card("bytes", "Where the bytes are",
    el("div.split", kinds.map(({ size, colour }) => el("i", { style: `flex:${size};${paint(colour)}` }))),
    legend(kinds.map(({ kind, size, colour }) => [colour, `${kind} ${bytesText(size)}`])),
    heaviest.length > 0 && [el("h3", "Largest layers"), el("div.bars", heaviest.map(line))]);
}

function tradeOffCard({ trade_offs }) {
  return trade_offs.length > 0 && card("trade-offs", "Accuracy against size", tradeOffChart(trade_offs),
    legend([["good", "chosen"], ["accent", "meets the budget"], ["before", "misses it"]]));
}

// Columns from `firstNumber` on hold figures.
function smallTable(titles, firstNumber, rows) {
  const cells = (tag, row) => el("tr", row.map((cell, i) => el(i < firstNumber ? tag : `${tag}.number`, cell)));
  return el("div.scrolls", el("table", el("thead", cells("th", titles)), el("tbody", rows.map((row) => cells("td", row)))));
}

function outputsCard({ fidelity, words }) {
  const row = (part, i) => [
    el("span.name", words.part_names[i]), el(`span.chip.${part.grade}`, part.grade), dbText(part.sqnr_db),
    part.agreement == null ? "–" : percentText(part.agreement, 1), part.kl == null ? "–" : valueText(part.kl),
  ];
  return fidelity.length > 0 && card("outputs", "Outputs, part by part",
    smallTable(["Part", "Grade", "SQNR", "Agreement", "KL"], 2, fidelity.map(row)));
}

function interfaceCard(report) {
  const several = new Set(report.io.map((port) => port.signature)).size > 1;
  const quantized = report.io.some((port) => port.scale != null);
  const row = (port) => [
    [el("span.soft", `${port.role} `), el("span.name", several ? `${port.signature}/${port.name}` : port.name)],
    `${port.dtype} [${(port.shape ?? []).map((size) => (size < 0 ? "?" : size)).join(", ")}]`,
    ...(quantized ? [port.scale == null ? "–" : +port.scale.toPrecision(9), port.zero_point ?? "–"] : []),
  ];
  const { npu, arena_bytes: arena } = report;
  return card("interface", "Using the file",
    smallTable(["Tensor", "Type", ...(quantized ? ["Scale", "Zero point"] : [])], 2, report.io.map(row)),
    facts([
      ["Arena", arena != null && `${arena.toLocaleString("en")} bytes, on this host's TFLite Micro`],
      ["NPU", npu && `${npu.ops} ops on ${npu.accelerator}, ${npu.cpu_ops.length || "none"} on the CPU; arena about ${bytesText(npu.arena_bytes)}`],
    ]));
}

function listCard(id, title, texts) {
  return texts.length > 0 && el(`section.card.${id}`, el("h2", title), el("ul", texts.map((text) => el("li", text))));
}

function showReport(report) {
  report.layers.forEach((layer, index) => (layer.index = index));
  const { words, verdict } = report;
  const [table, open] = layerTable(report);
  fill(document.getElementById("report"), {}, [
    pageHeader(report),
    el(`section.card.verdict.${verdict.replace(" ", "-")}`, el("strong", verdict), el("p", words.headline)),
    el("div.stats",
      costCard("Size", report.float_size, report.size, words.size),
      costCard(`Latency on this host (${runtimeName(report)}, 1 thread)`, report.float_latency_ms, report.latency_ms, words.latency),
      fidelityCard(report)),
    el("div.columns", culpritsCard(report, open), nextCard(report.next_step)),
    listCard("warnings", "Warnings", words.warnings),
    errorCard(report, open),
    el("div.columns", bytesCard(report, open), tradeOffCard(report) || el("div.stack", outputsCard(report), interfaceCard(report))),
    report.trade_offs.length > 0 && el("div.columns", outputsCard(report), interfaceCard(report)),
    listCard("notes", "Notes", report.notes),
    table,
    el("p.soft", `Verification took at most ${bytesText(report.verification_peak_memory)} of memory, in a process of its own.`),
  ]);
}

showReport(JSON.parse(document.getElementById("data").textContent));
