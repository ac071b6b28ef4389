// The budget, and the plans that were tried for it.

function limitsText({ min_sqnr, max_drop, max_size, max_arena }) {
  return [
    min_sqnr != null && `an SQNR of at least ${min_sqnr} dB`,
    max_drop != null && `a drop of at most ${max_drop} in the metric`,
    max_size != null && `a file of at most ${countText(max_size)} bytes`,
    max_arena != null && `an arena of at most ${countText(max_arena)} bytes`,
  ].filter(Boolean).join(" and ");
}

function budgetText(budget) {
  const limitsAccuracy = budget.min_sqnr != null || budget.max_drop != null;
  const aim = budget.optimize === "size" ? "the smallest plan" : limitsAccuracy ? "the fastest plan" : "a balance of speed and noise";
  const limits = limitsText(budget);
  return `The search looked for ${aim}${limits && ` with ${limits}`}.`;
}

function scoresText({ sqnr_db, drop }) {
  return [sqnr_db != null && dbText(sqnr_db), drop != null && `drop ${valueText(drop)}`].filter(Boolean).join(", ");
}

function outcome(plan) {
  if (plan.chosen) return { colour: "good", text: "chosen" };
  if (plan.meets_budget) return { colour: "accent", text: "passed in the search, not confirmed" };
  return { colour: "before", text: "misses the budget" };
}

function planFigures(plan) {
  const searched = scoresText(plan.search);
  return [
    `${countText(plan.size)} bytes`,
    plan.arena_bytes != null && `arena ${countText(plan.arena_bytes)} bytes`,
    `latency ${percentText(plan.cost)}`,
    searched && `search ${searched}`,
    plan.confirmation && `confirmation ${scoresText(plan.confirmation) || "failed"}`,
  ];
}

// One dot for each plan, all from the search's samples. A line leads to its confirmation.
function tradeOffChart(plans, budget) {
  const { min_sqnr: least, max_size: most } = budget ?? {};
  const confirmed = (plan) => plan.confirmation?.sqnr_db;
  const finite = [least, ...plans.flatMap((plan) => [plan.search.sqnr_db, confirmed(plan)])].filter((db) => db != null && db < EXACT_DB);
  const [low, high] = finite.length ? [Math.min(...finite) - 3, Math.max(...finite) + 3] : [0, 100];
  // A limit far above every plan would squeeze them into a corner.
  const sizeLimit = most < 2 * plans.at(-1).size ? most : null;
  const sizes = [...plans.map((plan) => plan.size), sizeLimit ?? plans[0].size];
  const margin = (Math.max(...sizes) - Math.min(...sizes)) * 0.08 || sizes[0] * 0.1;
  const [small, large] = [Math.max(0, Math.min(...sizes) - margin), Math.max(...sizes) + margin];
  const draw = (width) => {
    const [x, y] = [scale(small, large, 48, width - 8), scale(low, high, 194, 12)];
    const centres = plans.map((plan) => [x(plan.size), y(plan.search.sqnr_db)]);
    const colour = (plan) => `var(--${outcome(plan).colour})`;
    const dot = (plan) => shape("circle", {
      cx: x(plan.size), cy: y(plan.search.sqnr_db), r: plan.chosen ? 7 : 4.5, stroke: "var(--card)", "stroke-width": 1.5, fill: colour(plan),
    });
    const whisker = (plan) => shape("path", {
      class: "confirmation", d: `M${x(plan.size)} ${y(plan.search.sqnr_db)}V${y(confirmed(plan))}m-6 0h12`,
      fill: "none", stroke: colour(plan), "stroke-width": 2,
    });
    const shapes = [
      ticks(low, high, 6).map((db) => gridLine(y(db), 48, width, `${+db.toFixed(1)} dB`)),
      ticks(small, large, Math.max(2, width / 110)).filter((size) => x(size) < width - 28)
        .map((size) => label(x(size), 213, "middle", bytesText(size))),
      least != null && shape("line", { class: "limit", x1: 48, x2: width, y1: y(least), y2: y(least) }),
      sizeLimit && shape("line", { class: "limit", x1: x(sizeLimit), x2: x(sizeLimit), y1: 4, y2: 194 }),
      plans.filter((plan) => confirmed(plan) != null).map(whisker),
      [...plans].sort((a, b) => a.chosen - b.chosen).map(dot),
    ];
    return {
      shapes,
      around: (i) => ({ x: centres[i][0] - 11, y: centres[i][1] - 11, width: 22, height: 22 }),
      at: (left, top) => greatest(plans.length, (i) => -Math.hypot(centres[i][0] - left, centres[i][1] - top)),
    };
  };
  return chart({
    title: "SQNR against size for each plan tried", height: 220, count: plans.length, first: plans.findIndex((plan) => plan.chosen), draw,
    describe: (i) => figureList([`Marked: ${outcome(plans[i]).text}`, ...planFigures(plans[i])]),
  });
}

function budgetCard({ budget, trade_offs, layers }) {
  if (!budget && !trade_offs.length) return null;
  const plans = [...trade_offs].sort((a, b) => a.size - b.size);
  const plotted = plans.filter((plan) => plan.search.sqnr_db != null);
  const entry = (plan) => el("li", el("span.outcome", el("i", { style: paint(outcome(plan).colour) }), outcome(plan).text), " ", figureList(planFigures(plan)));
  const key = [
    plotted.length > 0 && "Every plan was measured on the search's samples.",
    plans.some((plan) => plan.confirmation) && "A confirmation measures it again, on held-out samples if there are any, and must meet the budget too.",
    "Latency is the target's estimate, with float at 100%.",
    layers.some((layer) => layer.rationale) ? "The table of layers says why each has its precision."
      : plans.length === 1 && "The first plan met the budget, so no layer was moved for it.",
  ];
  const picture = plotted.length > 1 && el("div.stack", tradeOffChart(plotted, budget),
    el("p.soft", "A dot is a plan in the search, and its bar leads to its confirmation. Dashes mark the budget."));
  return card("trade-offs", "Budget", budget && el("p.budget", budgetText(budget)),
    el("div.columns", picture, el("div.stack", el("h3", "Plans tried, by size"), el("ul.entries", plans.map(entry)))),
    el("p.soft", key.filter(Boolean).join(" ")));
}
