// A plot of values over message size, with its legend and a table of the same numbers.

const FRAME = { width: 400, height: 260, left: 76, right: 386, top: 10, bottom: 218 };
const MOST_MARKERS = 64;
const DASHES = ["none", "6 3", "2 3", "8 3 2 3"];
// Five shapes against seven colours give 35 pairs, and series differ without colour too.
const SHAPES = [
  "m-2.6 0a2.6 2.6 0 1 0 5.2 0a2.6 2.6 0 1 0-5.2 0",
  "m-2.4-2.4h4.8v4.8h-4.8z",
  "m0-3.4l3.2 5.8h-6.4z",
  "m0-3.4l3.4 3.4l-3.4 3.4l-3.4-3.4z",
  "m0 3.4l3.2-5.8h-6.4z",
];

const colourClass = (series) => `colour-${series.look % 7}`;

/** `spots` are [x, y, tooltip]. */
function seriesDrawing(series, spots, marked = spots) {
  const marker = ([x, y, tooltip]) =>
    svg(
      "path",
      { class: "point", d: `M${x} ${y}${SHAPES[series.look % SHAPES.length]}` },
      tooltip && svg("title", {}, tooltip),
    );
  return svg(
    "g",
    { class: `series ${colourClass(series)}` },
    svg("polyline", {
      class: "line",
      points: spots.map(([x, y]) => `${x},${y}`).join(" "),
      "stroke-dasharray": DASHES[series.dash % DASHES.length],
    }),
    marked.length <= MOST_MARKERS && marked.map(marker),
  );
}

function axisLabels({ quantity, better }) {
  const { left, right, top, bottom } = FRAME;
  const across = { x: (left + right) / 2, y: bottom + 36 };
  const up = { transform: `translate(8 ${(top + bottom) / 2}) rotate(-90)` };
  const squeeze = { textLength: bottom + top, lengthAdjust: "spacingAndGlyphs" };
  return [
    svg("text", { class: "axis-label", ...across }, "Message size (bytes, log₂ scale)"),
    svg("text", { class: "axis-label", ...up, ...(quantity.length > 34 && squeeze) }, quantity),
    svg("text", { class: "direction", y: 14, ...up }, `${better} is better`),
  ];
}

function curveChart(plot, shown, logarithmic) {
  const { left, right, top, bottom } = FRAME;
  const drawable = (series) => series.points.filter(([, value]) => !logarithmic || value > 0);
  const values = shown.flatMap(drawable).map(([, value]) => value);
  const across = sizeScale(plot.series.flatMap((series) => series.points.map(([size]) => size)));
  const up = logarithmic && values.length ? logScale(values) : linearScale(values);
  const x = (size) => (left + across.at(size) * (right - left)).toFixed(1);
  const y = (value) => (bottom - up.at(value) * (bottom - top)).toFixed(1);
  const spots = (series) =>
    drawable(series).map(([size, value]) => [
      x(size),
      y(value),
      `${series.label}: ${formatValue(value)} ${plot.unit} at ${counted(size, "byte")}`,
    ]);
  return svg(
    "svg",
    {
      class: "chart",
      viewBox: `0 0 ${FRAME.width} ${FRAME.height}`,
      "text-anchor": "middle",
      role: "img",
      "aria-label": `${plot.name}: ${plot.axis}, by message size`,
    },
    up.ticks.map((tick) => [
      svg("line", { class: "rule", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      svg(
        "text",
        { class: "y-tick", x: left - 6, y: y(tick), dy: 4, "text-anchor": "end" },
        formatTick(tick),
      ),
    ]),
    across.ticks.map((tick) => [
      svg("line", { class: "rule", x1: x(tick), x2: x(tick), y1: bottom, y2: bottom + 4 }),
      svg("text", { class: "x-tick", x: x(tick), y: bottom + 17 }, formatSize(tick)),
    ]),
    axisLabels(plot),
    shown.map((series) => seriesDrawing(series, spots(series))),
  );
}

function valueTable({ series, axis }) {
  const columns = series.map(({ points }) => groupBy(points, ([size]) => size));
  const sizes = [...new Set(columns.flatMap((column) => [...column.keys()]))].sort((a, b) => a - b);
  const cell = (points = []) =>
    el("td", {}, points.map(([, value]) => formatValue(value)).join("; "));
  const row = (size) =>
    el(
      "tr",
      {},
      el("th", { scope: "row" }, formatSize(size)),
      columns.map((c) => cell(c.get(size))),
    );
  const headings = ["Bytes", ...series.map(({ label }) => label)];
  const table = el(
    "table",
    { "aria-label": axis },
    el(
      "thead",
      {},
      el(
        "tr",
        {},
        headings.map((text) => el("th", { scope: "col" }, text)),
      ),
    ),
    el("tbody", {}, sizes.map(row)),
  );
  return el("div", { class: "table" }, table);
}

function curves(plot) {
  const [low, high] = extent(plot.series.flatMap((series) => series.points.map(([, v]) => v)));
  const hidden = new Set();
  const chart = el("div");
  const logarithmic = el("input", { type: "checkbox", onchange: () => draw() });
  // Latency spans decades, and on a linear axis the small sizes would all read as zero.
  logarithmic.checked = low > 0 && plot.better === "lower" && high / low > 30;
  const draw = () => {
    const shown = plot.series.filter((series) => !hidden.has(series));
    refill(chart, curveChart(plot, shown, logarithmic.checked));
  };
  const legendEntry = (series) => {
    const toggle = (event) => {
      if (!hidden.delete(series)) hidden.add(series);
      event.currentTarget.setAttribute("aria-pressed", !hidden.has(series));
      draw();
    };
    return el(
      "button",
      { type: "button", class: "plain", "aria-pressed": true, onclick: toggle },
      svg(
        "svg",
        { width: 26, height: 10 },
        seriesDrawing(
          series,
          [
            [0, 5],
            [26, 5],
          ],
          [[13, 5]],
        ),
      ),
      series.label,
    );
  };
  draw();
  return [
    chart,
    el("div", { class: "legend" }, plot.series.map(legendEntry)),
    high > 0 && el("label", { class: "logarithmic quiet" }, logarithmic, "Log scale"),
    lazyDetails({ class: "values" }, el("summary", {}, "Values"), () => valueTable(plot)),
  ];
}
