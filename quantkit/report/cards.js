// The cards that every kind of report has.

function pageHeader({ words, recipe, target }) {
  return el("header", el("h1", words.title), el("span.chip.usual", recipe), target && el("span.chip", target),
    el("span.soft", "quantkit report"));
}

function verdictCard({ words, verdict }) {
  return el(`section.card.verdict.${verdict.replace(" ", "-")}`, el("strong", verdict), el("p", words.headline));
}

function costCard(title, before, after, [beforeText, afterText, change]) {
  const most = Math.max(before, after);
  return el("section.card.stat", el("h3", title), el("div.figure", el("b", afterText), el("span.soft", change)),
    el("div.bars",
      el("span", "float"), bar(before / most || 0, "before"), el("span", beforeText),
      el("span", "quantized"), bar(after / most || 0), el("span", afterText)));
}

function toPaste(text) {
  const content = el("pre", { tabindex: 0 });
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

function bytesCard(report, open) {
  const kinds = Object.entries(report.bytes).map(([kind, size], i) => ({ kind, size, colour: `kind-${Math.min(i, 5)}` }));
  const heaviest = report.layers.filter((layer) => layer.bytes).sort((a, b) => b.bytes - a.bytes).slice(0, 6);
  const line = (layer) => [
    layerLink(layer, open),
    bar(layer.bytes / heaviest[0].bytes), el("span", bytesText(layer.bytes)),
  ];
  return card("bytes", "Where the bytes are",
    el("div.split", kinds.map(({ size, colour }) => el("i", { style: `flex:${size};${paint(colour)}` }))),
    legend(kinds.map(({ kind, size, colour }) => [colour, `${kind} ${bytesText(size)}`])),
    heaviest.length > 0 && [el("h3", "Largest layers"), el("div.bars", heaviest.map(line))]);
}

function listCard(id, title, texts) {
  return texts.length > 0 && el(`section.card.${id}`, el("h2", title), el("ul", texts.map((text) => el("li", text))));
}
