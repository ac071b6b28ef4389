// A decoder's page, from top to bottom.

function speedCard({ words }) {
  return el("section.card.stat", el("h3", "Decoding on this host (LiteRT, 1 thread)"),
    el("div.figure", el("b", words.latency), el("span.soft", "a token")), el("p.soft", `${words.model}.`));
}

function divergenceCard({ words, verdict }) {
  const [first, ...others] = words.figures;
  return el("section.card.stat", el("h3", "Fidelity to float"),
    el(`div.figure.${verdict.replace(" ", "-")}`, el("b", first), figureList(others)),
    el("p.soft", `On ${words.basis}, through prefill and the cache.`));
}

function answersCard({ answers }) {
  const reply = (title, text) =>
    el("div.stack", el("h3", title), text.trim() ? text.split("\n").map((line) => el("p", line)) : el("p.soft", "(nothing)"));
  return answers && card("answers", "The same prompt, to both", el("p.name", answers.prompt),
    el("div.columns", reply("The .litertlm, in LiteRT-LM", answers.answer), reply("Float", answers.float_answer)));
}

function harmCard(report, open) {
  const harmful = report.layers.filter((layer) => layer.harm).sort((a, b) => b.harm - a.harm).slice(0, 6);
  const line = (layer) => [layerLink(layer, open), bar(layer.harm / harmful[0].harm, "added"), el("span", valueText(layer.harm, 2))];
  return harmful.length > 0 && card("culprits", "Where the error comes from",
    el("h3", "Estimated KL divergence of each layer's rounding"), el("div.bars", harmful.map(line)));
}

function showReport(report) {
  report.layers.forEach((layer, index) => Object.assign(layer, { index }));
  const [table, open] = layerTable(report);
  fill(document.getElementById("report"), {}, [
    pageHeader(report),
    verdictCard(report),
    el("div.stats", costCard("Size", report.float_size, report.size, report.words.size), speedCard(report), divergenceCard(report)),
    answersCard(report),
    nextCard(report.next_step),
    listCard("warnings", "Warnings", report.words.warnings),
    el("div.columns", harmCard(report, open), bytesCard(report, open)),
    listCard("notes", "Notes", report.notes),
    table,
  ]);
}

showReport(JSON.parse(document.getElementById("data").textContent));
