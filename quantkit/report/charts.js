// Each series is one SVG path, so a chart of thousands of layers is still a handful of elements.

// A plot of `count` items. It marks one, which its caption names, and pointer and keys move the mark.
// It is drawn at its true width, and again when that changes, so that text keeps its size.
// `draw` gives the shapes, the box that marks an item, and the item at a point.
function chart({ title, height, count, first, draw, describe, open }) {
  const box = el("div.chart", {
    style: `height:${height}px`, tabindex: 0, role: "slider", "aria-label": title, "aria-valuemin": 1, "aria-valuemax": count,
  });
  const [caption, marker] = [el("figcaption"), shape("rect", { class: "marker", rx: 3 })];
  let [marked, drawn, finger] = [null, null, false];
  function mark(index) {
    index = Math.max(0, Math.min(count - 1, index));
    if (index !== marked) {
      caption.replaceChildren(describe(index));
      fill(box, { "aria-valuenow": index + 1, "aria-valuetext": caption.textContent }, []);
    }
    marked = index;
    if (drawn) fill(marker, drawn.around(marked), []);
  }
  function point({ clientX, clientY }) {
    const { left, top } = box.getBoundingClientRect();
    if (drawn) mark(drawn.at(clientX - left, clientY - top));
  }
  function press(event) {
    const leap = Math.ceil(count / 10);
    const step = {
      ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, PageDown: -leap, PageUp: leap, Home: -count, End: count,
    }[event.key];
    const opens = open && ["Enter", " "].includes(event.key);
    if (event.altKey || event.ctrlKey || event.metaKey || !(step || opens)) return;
    event.preventDefault();
    if (opens) open(marked);
    else mark(marked + step);
  }
  fill(box, {
    onkeydown: press,
    onpointerdown: (event) => { finger = event.pointerType === "touch"; point(event); },
    onpointermove: point,
    // A finger cannot hover, so a tap only marks. The caption has the link.
    onclick: () => finger || open?.(marked),
  }, []);
  new ResizeObserver(() => {
    const width = box.clientWidth;
    if (!width || width === drawn?.width) return;
    drawn = { width, ...draw(width) };
    box.replaceChildren(shape("svg", { width, height, "aria-hidden": true }, marker, ...drawn.shapes));
    mark(marked);
  }).observe(box);
  mark(first);
  return el("figure", box, caption);
}

// The first index below `count` at which `measure` is greatest.
function greatest(count, measure) {
  let best = 0;
  for (let i = 1; i < count; i++) if (measure(i) > measure(best)) best = i;
  return best;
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
  // The most blamed. Where none is, the one that adds most error.
  const harm = ({ error }) => error.share || -(error.added_db + EXACT_DB);
  const worstOf = (start, end) => start + greatest(end - start, (i) => harm(layers[start + i]));
  const worst = worstOf(0, layers.length);
  const describe = (i) => el("div",
    el("div", el("span.soft", i === worst && layers[i].error.share ? "Marked, and most to blame: " : "Marked: "),
      layerLink(layers[i], open), el("span.soft", ` ${layers[i].op.toLowerCase()}, row ${layers[i].index + 1}`)),
    " ", figureList(errorFigures(layers[i].error).map(([name, figure]) => `${name} ${figure}`)));
  const draw = (width) => {
    const [left, base, floor] = [48, 186, 268];
    const pitch = (width - left) / layers.length;
    const thick = Math.max(1, Math.min(18, pitch * 0.5));
    const middle = (i) => left + (i + 0.5) * pitch;
    const y = scale(top, bottom, 10, base);
    const lane = scale(0, largest, floor, 218);
    const columns = (height, ground) =>
      layers.map(({ error }, i) => block(middle(i) - thick / 2, thick, height(error), ground));
    const around = (i) => ({ x: middle(i) - Math.max(5, pitch) / 2, width: Math.max(5, pitch), y: 4, height: floor - 4 });
    // Where layers are closer than a pointer can tell, it means the one that stands out.
    const at = (x) => {
      const index = (position) => Math.max(0, Math.min(layers.length - 1, Math.floor((position - left) / pitch)));
      return pitch < 3 ? worstOf(index(x - 2), index(x + 2) + 1) : index(x);
    };
    const total = layers.map(({ error }, i) => `${i ? "L" : "M"}${middle(i).toFixed(1)} ${y(error.sqnr_db).toFixed(1)}`);
    const shapes = [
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
    ];
    return { shapes, around, at };
  };
  return chart({
    title: "Error along the network", height: 290, count: layers.length, first: worst, draw, describe, open: (i) => open(layers[i]),
  });
}

function errorFigures(error) {
  return [
    ["Inherited", dbText(error.inherited_db)],
    ["Added", dbText(error.added_db)],
    ["Together", dbText(error.sqnr_db)],
    ["Effect on outputs", `${error.effect_estimated ? "about " : ""}${dbText(error.effect_db)}`],
    ["Blame", percentText(error.share)],
  ];
}

function histogram({ low, high, counts, clipped_counts: clipped, grid }) {
  const step = (high - low) / counts.length;
  const total = counts.reduce((sum, count) => sum + count);
  // Enough to tell one bin from the next, also far from zero.
  const digits = Math.max(3, Math.ceil(Math.log10(Math.max(-low, high) / step || 1)) + 1);
  const edgeText = (value) => valueText(value, Math.min(digits, 9));
  const describe = (i) => figureList([
    `Marked: ${edgeText(low + i * step)} to ${edgeText(low + (i + 1) * step)}`,
    `${percentText(counts[i] / total, 2)} of the values`,
    clipped[i] > 0 && `${percentText(clipped[i] / total, 2)} clipped`,
  ]);
  const draw = (width) => {
    const base = 128;
    const x = scale(low, high, 2, width - 2);
    const y = scale(0, Math.log1p(Math.max(...counts)), base, 20);
    const pitch = (width - 4) / counts.length;
    const [kept, cut] = [[], []];
    counts.forEach((count, i) => {
      const lost = clipped[i] ?? 0;
      const parts = [[kept, count - lost], [cut, lost]].filter(([, size]) => size);
      // A bin that an end of the range runs through is split, with the clipped half outward.
      if (lost && low + (i + 0.5) * step < (grid.low + grid.high) / 2) parts.reverse();
      const thick = Math.max(1, pitch - 1) / parts.length;
      parts.forEach(([series, size], j) => series.push(block(2 + i * pitch + j * thick, thick, y(Math.log1p(size)), base)));
    });
    const edge = (value) => shape("line", { x1: x(value), x2: x(value), y1: 4, y2: base, stroke: "var(--good)", "stroke-dasharray": "3 3" });
    const inside = ticks(low, high, Math.max(2, width / 80)).filter((t) => x(t) > 24 && x(t) < width - 24);
    const shapes = [
      grid && shape("rect", { class: "range", x: x(grid.low), width: x(grid.high) - x(grid.low), y: 4, height: base - 4, fill: "var(--good)", opacity: 0.1 }),
      grid && [edge(grid.low), edge(grid.high)],
      area("kept", "accent", kept),
      area("clipped", "ruined", cut),
      shape("line", { class: "grid", x1: 0, x2: width, y1: base, y2: base }),
      inside.map((value) => label(x(value), 144, "middle", edgeText(value))),
    ];
    return { shapes, around: (i) => ({ x: 1.5 + i * pitch, width: pitch, y: 4, height: base - 4 }), at: (left) => Math.floor((left - 2) / pitch) };
  };
  const first = greatest(counts.length, (i) => (clipped.length ? clipped : counts)[i]);
  return chart({ title: "Histogram of the layer's values", height: 150, count: counts.length, first, draw, describe });
}
