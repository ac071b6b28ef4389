// Each series is one SVG path, so a chart of thousands of layers is still a handful of elements.

// Drawn at its true width, and again when that changes, so that text keeps its size.
function chart(label, height, draw) {
  const box = el("div.chart", { style: `height:${height}px` });
  let drawn = 0;
  new ResizeObserver(() => {
    const width = box.clientWidth;
    if (!width || width === drawn) return;
    drawn = width;
    const svg = shape("svg", { width, height, role: "img", "aria-label": label });
    box.replaceChildren(svg);
    fill(svg, {}, draw(width, svg, box));
  }).observe(box);
  return box;
}

function scale(low, high, from, to) {
  return (value) => from + ((Math.max(low, Math.min(high, value)) - low) / (high - low || 1)) * (to - from);
}

function ticks(low, high, most) {
  const unit = 10 ** Math.floor(Math.log10((high - low) / most || 1));
  const step = unit * [1, 2, 5, 10].find((factor) => (high - low) / (unit * factor) <= most);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

const label = (x, y, anchor, text) => shape("text", { x, y, "text-anchor": anchor }, text);
const block = (x, width, top, bottom) => `M${x.toFixed(1)} ${bottom}V${top.toFixed(1)}h${width.toFixed(2)}V${bottom}z`;
const area = (series, colour, pieces) => shape("path", { class: series, d: pieces.join(""), fill: `var(--${colour})` });

function gridLine(y, left, right, text) {
  return [shape("line", { class: "grid", x1: left, x2: right, y1: y, y2: y }), label(left - 8, y + 4, "end", text)];
}

function errorChart(layers, open) {
  const lowest = layers.reduce((db, { error }) => Math.min(db, error.sqnr_db, error.added_db, error.inherited_db), 100);
  const top = Math.max(-20, Math.floor(lowest / 10) * 10);
  const bottom = Math.max(60, top + 40);
  const largest = layers.reduce((share, { error }) => Math.max(share, error.share), 0.01);
  return chart("Error along the network", 290, (width, svg, box) => {
    const [left, base, floor] = [48, 186, 268];
    const pitch = (width - left) / layers.length;
    const thick = Math.max(1, Math.min(18, pitch * 0.5));
    const middle = (i) => left + (i + 0.5) * pitch;
    const y = scale(top, bottom, 10, base);
    const lane = scale(0, largest, floor, 218);
    const columns = (height, ground) =>
      layers.map(({ error }, i) => block(middle(i) - thick / 2, thick, height(error), ground));
    const pointer = shape("rect", { class: "pointer", y: 4, height: floor - 4, width: 0 });
    const tip = el("div.tip", { hidden: "" });
    const under = (event) => {
      const index = Math.floor((event.clientX - svg.getBoundingClientRect().left - left) / pitch);
      return Math.max(0, Math.min(layers.length - 1, index));
    };
    box.append(tip);
    fill(svg, {
      style: "cursor:pointer",
      onclick: (event) => open(layers[under(event)]),
      onpointerleave: () => { tip.hidden = true; pointer.setAttribute("width", 0); },
      onpointermove: (event) => {
        const i = under(event);
        fill(pointer, { x: left + i * pitch, width: Math.max(2, pitch) }, []);
        tip.replaceChildren(el("div.name", layers[i].label), errorFigures(layers[i].error));
        tip.style.left = `${Math.max(0, middle(i) > width / 2 ? middle(i) - 256 : Math.min(middle(i) + 16, width - 240))}px`;
        tip.hidden = false;
      },
    }, []);
    const total = layers.map(({ error }, i) => `${i ? "L" : "M"}${middle(i).toFixed(1)} ${y(error.sqnr_db).toFixed(1)}`);
    return [
      ticks(top, bottom, 7).map((db) => gridLine(y(db), left, width, `${db} dB`)),
      area("inherited", "inherited", layers.map(({ error }, i) => block(left + i * pitch, pitch + 0.3, y(error.inherited_db), base))),
      area("added", "added", columns((error) => y(error.added_db), base)),
      shape("path", { class: "total", d: total.join(""), fill: "none", stroke: "var(--accent)", "stroke-width": 2, "stroke-linejoin": "round" }),
      label(left, 209, "start", "Share of the error in the outputs"),
      gridLine(floor, left, width, "0%"),
      gridLine(218, left, width, percentText(largest)),
      area("share", "ruined", columns((error) => lane(error.share), floor)),
      label(left, 285, "start", "inputs"),
      label(width, 285, "end", "outputs"),
      pointer,
    ];
  });
}

function errorFigures(error) {
  const effect = `${error.effect_estimated ? "about " : ""}${dbText(error.effect_db)}`;
  return facts([
    ["Inherited", dbText(error.inherited_db)],
    ["Added", dbText(error.added_db)],
    ["Together", dbText(error.sqnr_db)],
    ["Effect on outputs", effect],
  ]);
}

function facts(entries) {
  return el("dl", entries.filter(([, value]) => value).map(([name, value]) => [el("dt", name), el("dd", value)]));
}

function histogram({ low, high, counts, grid }) {
  return chart("Histogram of the layer's values", 150, (width) => {
    const base = 128;
    const x = scale(low, high, 2, width - 2);
    const y = scale(0, Math.log1p(Math.max(...counts)), base, 20);
    const step = (high - low) / counts.length;
    const bins = (clipped) =>
      counts.flatMap((count, i) => {
        const [from, to] = [low + i * step, low + (i + 1) * step];
        const outside = Boolean(grid) && (to < grid.low || from > grid.high);
        return outside === clipped ? [block(x(from), Math.max(1, x(to) - x(from) - 1), y(Math.log1p(count)), base)] : [];
      });
    const edge = (value) => shape("line", { x1: x(value), x2: x(value), y1: 4, y2: base, stroke: "var(--good)", "stroke-dasharray": "3 3" });
    const inside = ticks(low, high, Math.max(2, width / 80)).filter((t) => x(t) > 24 && x(t) < width - 24);
    return [
      grid && shape("rect", { class: "range", x: x(grid.low), width: x(grid.high) - x(grid.low), y: 4, height: base - 4, fill: "var(--good)", opacity: 0.1 }),
      area("kept", "accent", bins(false)),
      area("clipped", "ruined", bins(true)),
      grid && [edge(grid.low), edge(grid.high)],
      shape("line", { class: "grid", x1: 0, x2: width, y1: base, y2: base }),
      inside.map((value) => label(x(value), 144, "middle", valueText(value))),
    ];
  });
}

function tradeOffChart(candidates) {
  const finite = candidates.map((c) => c.sqnr_db).filter((db) => db < EXACT_DB);
  const [low, high] = finite.length ? [Math.min(...finite) - 3, Math.max(...finite) + 3] : [0, 100];
  const sizes = candidates.map((c) => c.size);
  const margin = (Math.max(...sizes) - Math.min(...sizes)) * 0.08 || sizes[0] * 0.1;
  const [small, large] = [Math.max(0, Math.min(...sizes) - margin), Math.max(...sizes) + margin];
  return chart("Fidelity against size for each plan tried", 220, (width) => {
    const [x, y] = [scale(small, large, 48, width - 8), scale(low, high, 194, 10)];
    const point = (c) =>
      shape("circle", {
        cx: x(c.size), cy: y(c.sqnr_db), r: c.chosen ? 7 : 4.5, stroke: "var(--card)", "stroke-width": 1.5,
        fill: `var(--${c.chosen ? "good" : c.meets_budget ? "accent" : "before"})`,
      }, shape("title", {}, `${bytesText(c.size)}, ${dbText(c.sqnr_db)}, estimated latency ${c.cost.toFixed(2)} of float's`));
    return [
      ticks(low, high, 6).map((db) => gridLine(y(db), 48, width, `${+db.toFixed(1)} dB`)),
      ticks(small, large, Math.max(2, width / 110)).filter((size) => x(size) < width - 28)
        .map((size) => label(x(size), 213, "middle", bytesText(size))),
      [...candidates].sort((a, b) => a.chosen - b.chosen).map(point),
    ];
  });
}
