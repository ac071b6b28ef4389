// The table of layers. It sorts and filters all of them, and builds rows for one page of them.

const ROWS_AT_ONCE = 100;

// A column's `kind` is its class, by which the style sheet sizes it, or hides it where room is short.
function layerColumns(report) {
  const sqnr = (title, field) => ({
    title, kind: `number.${title.toLowerCase()}`, key: (l) => l.error?.[field], cell: (l) => dbText(l.error?.[field]),
  });
  const name = (layer) => el("button.link.name", { title: printable(layer.name) }, layer.label);
  const methods = (layer) => layer.methods.join(", ");
  const share = ({ error }) => error ? el("span.blame", bar(error.share), percentText(error.share)) : "–";
  const precision = ({ precision }) => el(precision === report.recipe ? "span.chip.usual" : "span.chip", precision);
  const analyzed = report.layers.some((layer) => layer.error);
  return [
    { title: "#", kind: "number.position", key: (l) => l.index, cell: (l) => el("span.soft", l.index + 1) },
    { title: "Layer", kind: "label", key: (l) => l.label, cell: name },
    { title: "Op", kind: "op", key: (l) => l.op, cell: (l) => el("span.soft", l.op.toLowerCase()) },
    { title: "Precision", kind: "precision", key: (l) => l.precision, cell: precision },
    report.layers.some(methods) && { title: "Methods", kind: "methods", key: (l) => methods(l) || null, cell: methods },
    { title: "Size", kind: "number.size", falling: true, key: (l) => l.bytes, cell: (l) => l.bytes ? bytesText(l.bytes) : "" },
    analyzed && sqnr("Inherited", "inherited_db"),
    analyzed && sqnr("Added", "added_db"),
    analyzed && { title: "Blame", kind: "number.share", falling: true, key: (l) => l.error?.share, cell: share },
  ].filter(Boolean);
}

function layerDetail(layer) {
  const values = layer.error?.distribution;
  const grid = values?.grid;
  const description = facts([
    ["Name", el("span.name", [...new Set(layer.name.split(";"))].map((part) => el("div", part)))],
    ["Op", `${layer.op}, ${layer.precision}`],
    ["Methods", layer.methods.join(", ")],
    ["Constants", layer.bytes > 0 && bytesText(layer.bytes)],
    ["Range", grid && `${valueText(grid.low)} to ${valueText(grid.high)}, in steps of ${valueText(grid.step)}`],
    ["Clipped", layer.clipped],
    ["Error", layer.error?.explanation],
    ...(layer.error ? errorFigures(layer.error) : []),
  ]);
  const key = [["accent", "float values, log scale"], grid && ["good", "chosen range"], values?.clipped > 0 && ["ruined", "clipped"]];
  const picture = values ? el("div", histogram(values), legend(key.filter(Boolean))) : el("p.soft", "No values were recorded for this layer.");
  return el("div.columns", description, picture);
}

function ordering({ key }, falling) {
  return (a, b) => {
    const [x, y] = [key(a), key(b)];
    // Layers with no figure go last either way.
    if (x == null || y == null) return (x == null) - (y == null);
    return (x < y ? -1 : x > y ? 1 : 0) * (falling ? -1 : 1);
  };
}

// Returns the section, and a function that shows one layer's row opened.
function layerTable(report) {
  const columns = layerColumns(report);
  const view = { column: columns[0], falling: false, start: 0, opened: new Set() };
  const [body, count] = [el("tbody"), el("span.soft", { role: "status" })];
  const restart = () => { view.start = 0; render(); };
  const search = el("input", { type: "search", placeholder: "Filter by name, op or reason", "aria-label": "Filter layers", oninput: restart });
  const precisions = [...new Set(report.layers.map((layer) => layer.precision))].sort();
  const choice = el("select", { "aria-label": "Precision", onchange: restart },
    el("option", { value: "" }, "Any precision"), precisions.map((name) => el("option", name)));
  const turn = (rows) => () => {
    view.start += rows;
    render();
    section.scrollIntoView();
    body.querySelector("button").focus({ preventScroll: true });
  };
  const earlier = el("button.plain", { onclick: turn(-ROWS_AT_ONCE) }, "Previous");
  const later = el("button.plain", { onclick: turn(ROWS_AT_ONCE) }, "Next");
  const pager = el("div.filters", earlier, later);
  const heads = columns.map((column) => {
    const onclick = () => {
      view.falling = view.column === column ? !view.falling : Boolean(column.falling);
      view.column = column;
      restart();
    };
    return el(`th.${column.kind}`, el("button.link", { onclick }, column.title));
  });

  function matching() {
    const words = search.value.toLowerCase().split(/\s+/);
    const text = (l) => [l.name, l.label, l.op, l.precision, l.reason, l.rationale, ...l.methods].join(" ").toLowerCase();
    return report.layers
      .filter((layer) => (!choice.value || layer.precision === choice.value) && words.every((word) => text(layer).includes(word)))
      .sort(ordering(view.column, view.falling));
  }

  function rowsFor(layer) {
    const why = layer.rationale || layer.reason;
    const row = el("tr.layer", { "data-index": layer.index },
      columns.map((column) => el(`td.${column.kind}`, column.cell(layer))), why && el("td.why.soft", why));
    const detail = () => el("tr.detail", el("td", { colspan: columns.length }, layerDetail(layer)));
    const mark = () => {
      row.querySelector("button").setAttribute("aria-expanded", view.opened.has(layer));
      return row.classList.toggle("open", view.opened.has(layer));
    };
    row.addEventListener("click", () => {
      if (!view.opened.delete(layer)) view.opened.add(layer);
      if (mark()) row.after(detail());
      else row.nextSibling.remove();
    });
    return mark() ? [row, detail()] : [row];
  }

  function render() {
    const layers = matching();
    const shown = layers.slice(view.start, view.start + ROWS_AT_ONCE);
    body.replaceChildren(...shown.flatMap(rowsFor));
    const [first, last, all] = [view.start + 1, view.start + shown.length, layers.length].map(countText);
    count.textContent = shown.length ? `${first} to ${last} of ${all}` : "No layer matches";
    pager.style.display = shown.length < layers.length ? "" : "none";
    earlier.disabled = view.start === 0;
    later.disabled = view.start + ROWS_AT_ONCE >= layers.length;
    heads.forEach((head) => head.removeAttribute("aria-sort"));
    heads[columns.indexOf(view.column)].setAttribute("aria-sort", view.falling ? "descending" : "ascending");
  }

  function open(layer) {
    search.value = choice.value = "";
    view.opened.add(layer);
    view.start = Math.floor(matching().indexOf(layer) / ROWS_AT_ONCE) * ROWS_AT_ONCE;
    render();
    const row = body.querySelector(`[data-index="${layer.index}"]`);
    row.scrollIntoView();
    row.querySelector("button").focus({ preventScroll: true });
  }

  render();
  const longest = Math.max(9, ...precisions.map((name) => name.length));
  const section = el("section.card", { id: "layers", style: `--precision-length:${longest}` },
    el("div.heading", el("h2", "Layers"), count),
    el("div.filters", search, choice), el("table", el("thead", el("tr", heads)), body), pager);
  return [section, open];
}
