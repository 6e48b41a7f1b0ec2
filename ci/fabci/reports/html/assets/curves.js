// A plot of values over message size, with its legend and a table of the same numbers.

const FRAME = { width: 400, height: 260, left: 76, right: 386, top: 10, bottom: 218 };
const MOST_MARKERS = 64;
const DASHES = ["none", "6 3", "2 3", "8 3 2 3"];
// Five shapes and seven colours give 35 styles, and the shapes tell series apart without colour.
const SHAPES = [
  "m-2.6 0a2.6 2.6 0 1 0 5.2 0a2.6 2.6 0 1 0-5.2 0",
  "m-2.4-2.4h4.8v4.8h-4.8z",
  "m0-3.4l3.2 5.8h-6.4z",
  "m0-3.4l3.4 3.4l-3.4 3.4l-3.4-3.4z",
  "m0 3.4l3.2-5.8h-6.4z",
];

const colourClass = ({ tone, styleIndex }) => (tone ? `toned ${tone}` : `colour-${styleIndex % 7}`);

/**
 * Each of `positions` is [x, y, tooltip, [the y of both ends of its range]].
 * A series with a `tone`, the CSS class of a verdict, is drawn without a line.
 */
function seriesDrawing(series, positions, marked = positions) {
  const marker = ([x, y, tooltip]) =>
    svg(
      "path",
      { class: "point", d: `M${x} ${y}${SHAPES[series.styleIndex % SHAPES.length]}` },
      tooltip && svg("title", {}, tooltip),
    );
  return svg(
    "g",
    { class: `series ${colourClass(series)}` },
    positions.map(
      ([x, , , ends]) =>
        ends && svg("line", { class: "range", x1: x, x2: x, y1: ends[0], y2: ends[1] }),
    ),
    !series.tone &&
      svg("polyline", {
        class: "line",
        points: positions.map(([x, y]) => `${x},${y}`).join(" "),
        "stroke-dasharray": DASHES[series.dash % DASHES.length],
      }),
    (series.tone || marked.length <= MOST_MARKERS) && marked.map(marker),
  );
}

function legendSample(series) {
  const ends = [
    [0, 5],
    [26, 5],
  ];
  return svg("svg", { width: 26, height: 10 }, seriesDrawing(series, ends, [[13, 5]]));
}

function sizeAxis({ series }) {
  return {
    ...sizeScale(series.flatMap(({ points }) => points.map(([size]) => size))),
    format: formatSize,
    label: "Message size (bytes, log₂ scale)",
    by: "message size",
  };
}

function axisLabels({ quantity, better }, label) {
  const { left, right, top, bottom } = FRAME;
  const xAxis = { x: (left + right) / 2, y: bottom + 36 };
  const yAxis = { transform: `translate(8 ${(top + bottom) / 2}) rotate(-90)` };
  const squeeze = { textLength: bottom + top, lengthAdjust: "spacingAndGlyphs" };
  return [
    svg("text", { class: "axis-label", ...xAxis }, label),
    svg("text", { class: "axis-label", ...yAxis, ...(quantity.length > 34 && squeeze) }, quantity),
    svg("text", { class: "direction", y: 14, ...yAxis }, `${better} is better`),
  ];
}

/** Points are [size, value, {range, tooltip}]. A plot may have its own `xAxis` and `yAxis`. */
function curveChart(plot, shown, logarithmic) {
  const { left, right, top, bottom } = FRAME;
  const drawable = (series) => series.points.filter(([, value]) => !logarithmic || value > 0);
  const values = shown
    .flatMap(drawable)
    .flatMap(([, value, more]) => [value, ...(more?.range ?? [])])
    .filter((value) => !logarithmic || value > 0);
  const xAxis = plot.xAxis ?? sizeAxis(plot);
  const yAxis =
    plot.yAxis ?? (logarithmic && values.length ? logScale(values) : linearScale(values));
  const height = (value) => Math.min(Math.max(yAxis.at(value) || 0, 0), 1);
  const x = (size) => (left + xAxis.at(size) * (right - left)).toFixed(1);
  const y = (value) => (bottom - height(value) * (bottom - top)).toFixed(1);
  const positions = (series) =>
    drawable(series).map(([size, value, { range, tooltip } = {}]) => [
      x(size),
      y(value),
      tooltip ?? `${series.label}: ${formatValue(value)} ${plot.unit} at ${counted(size, "byte")}`,
      range?.map(y),
    ]);
  return svg(
    "svg",
    {
      class: "chart",
      viewBox: `0 0 ${FRAME.width} ${FRAME.height}`,
      "text-anchor": "middle",
      role: "img",
      "aria-label": `${plot.name}: ${plot.axis}, by ${xAxis.by}`,
    },
    yAxis.ticks.map((tick) => [
      svg("line", { class: "rule", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      svg(
        "text",
        { class: "y-tick", x: left - 6, y: y(tick), dy: 4, "text-anchor": "end" },
        (yAxis.format ?? formatTick)(tick),
      ),
    ]),
    xAxis.ticks.map((tick) => [
      svg("line", { class: "rule", x1: x(tick), x2: x(tick), y1: bottom, y2: bottom + 4 }),
      svg("text", { class: "x-tick", x: x(tick), y: bottom + 17 }, xAxis.format(tick)),
    ]),
    plot.yAxis && svg("line", { class: "zero", x1: left, x2: right, y1: y(0), y2: y(0) }),
    axisLabels(plot, xAxis.label),
    shown.map((series) => seriesDrawing(series, positions(series))),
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
  logarithmic.checked = low > 0 && plot.better === "lower" && high / low > (plot.logFrom ?? 30);
  const draw = () => {
    const shown = plot.series.filter((series) => !hidden.has(series));
    setChildren(chart, curveChart(plot, shown, logarithmic.checked));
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
      legendSample(series),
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
