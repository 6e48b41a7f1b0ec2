// Shows the metric changes of a comparison: the values before and after, the change with its
// interval, the trend over earlier runs, and a table of verdicts.

const VERDICTS = {
  worse: { label: "worse", tone: "failed", styleIndex: 2 },
  better: { label: "better", tone: "passed", styleIndex: 3 },
  same: { label: "same", tone: "skipped", styleIndex: 0 },
  unknown: { label: "not enough data", tone: "error", styleIndex: 1 },
};
const OPEN_AT_FIRST = 3;
const CHANGE = new Intl.NumberFormat("en-US", {
  style: "percent",
  signDisplay: "exceptZero",
  maximumFractionDigits: 1,
});

const hasChanged = ({ verdict }) => verdict === "worse" || verdict === "better";
const formatChange = (fraction) => CHANGE.format(fraction);
const formatInterval = ({ low, high }) =>
  low === null || high === null ? "" : `${formatChange(low)} to ${formatChange(high)}`;
const atSize = ({ size }) => (size === null ? "" : ` at ${counted(size, "byte")}`);

function verdictCounts(rows) {
  const count = (verdict) => rows.filter((row) => row.verdict === verdict).length;
  const [worse, better, unknown] = ["worse", "better", "unknown"].map(count);
  return [
    worse && `${formatCount(worse)} worse`,
    better && `${formatCount(better)} better`,
    unknown && `not enough data for ${formatCount(unknown)} of ${formatCount(rows.length)}`,
  ].filter(Boolean);
}

function metricPlot({ name, unit, better }, series, quantity = unit ? `${name} (${unit})` : name) {
  return { name, unit, better, quantity, axis: `${quantity}, ${better} is better`, series };
}

function metricFigure(kind, title, ...content) {
  const caption = el("figcaption", {}, el("h3", {}, title));
  return el("figure", { class: `panel ${kind}` }, caption, content);
}

function chartWithLegend(plot) {
  const entry = (series) => el("span", {}, legendSample(series), series.label);
  const shown = plot.series.filter(({ points }) => points.length);
  return [curveChart(plot, shown, false), el("div", { class: "legend" }, shown.map(entry))];
}

function beforeAfterFigure(group, rows, labels) {
  const series = ["before", "after"].map((side, styleIndex) => {
    const point = (row) => {
      const { median, least, most, count } = row[side];
      const spread = `${formatValue(least)} to ${formatValue(most)} in ${counted(count, "run")}`;
      const value = `${labels[side]}: ${formatValue(median)} ${group.unit}${atSize(row)}`;
      const more = count > 1 ? { range: [least, most], tooltip: `${value} (${spread})` } : {};
      return [row.size, median, more];
    };
    const points = rows.filter((row) => row[side].count).map(point);
    return { label: labels[side], styleIndex, dash: 1 - styleIndex, points };
  });
  const plot = { ...metricPlot(group, series), logFrom: 5 };
  return metricFigure("sides", "Medians, with minimum and maximum", curves(plot));
}

function changeFigure(group, all) {
  const rows = all.filter(({ change }) => change !== null);
  if (!rows.length) return null;
  const point = (row) => {
    const interval = formatInterval(row);
    const words = [formatChange(row.change), interval && `(${interval})`].filter(Boolean);
    const tooltip = `${words.join(" ")}${atSize(row)}: ${VERDICTS[row.verdict].label}`;
    return [row.size, row.change, { range: interval ? [row.low, row.high] : undefined, tooltip }];
  };
  const series = Object.entries(VERDICTS).map(([verdict, styleIndex]) => ({
    ...styleIndex,
    points: rows.filter((row) => row.verdict === verdict).map(point),
  }));
  // The intervals of a few runs can be so wide that they would flatten the changes.
  const [least, most] = extent([0, ...rows.map(({ change }) => change)]);
  const ends = rows.flatMap(({ low, high }) => [
    Math.max(low, least - 0.5),
    Math.min(high, most + 0.5),
  ]);
  const yAxis = { ...linearScale([least, most, ...ends, -0.01, 0.01]), format: formatChange };
  const plot = { ...metricPlot(group, series, `change of ${group.name}`), yAxis };
  return metricFigure("change", "Change, with its interval", chartWithLegend(plot));
}

/** Runs are spaced evenly, since they come in bursts. */
function trendPlot(group, row, labels) {
  const { trend, after } = row;
  const withUnit = (value) => `${formatValue(value)} ${group.unit}`;
  const earlier = trend.map(({ started, commit, value }, i) => {
    const which = [commit.slice(0, 12), formatInstant(started)].filter(Boolean).join(", ");
    return [i, value, { tooltip: `${which}: ${withUnit(value)}` }];
  });
  const tooltip = `${labels.after}: ${withUnit(after.median)}`;
  const latest = after.count ? [[trend.length, after.median, { tooltip }]] : [];
  const step = Math.ceil(trend.length / 5);
  const xAxis = {
    ticks: multiples(step, 0, Math.floor((trend.length - 1) / step)),
    at: (run) => run / trend.length,
    format: (run) => formatInstant(trend[run].started).match(/-(\d\d-\d\d)/)?.[1] ?? "",
    label: "Runs, the oldest first (month-day)",
    by: "run",
  };
  const series = [
    { label: "earlier runs", styleIndex: 0, dash: 0, points: earlier },
    { label: labels.after, styleIndex: 1, dash: 0, points: latest },
  ];
  return { ...metricPlot(group, series), xAxis };
}

/** Shows one message size at a time, and at first the one that changed most. */
function trendFigure(group, labels) {
  const rows = group.rows.filter(({ trend }) => trend.length);
  if (!rows.length) return null;
  const chart = el("div");
  const draw = () =>
    setChildren(chart, chartWithLegend(trendPlot(group, rows[choice.selectedIndex], labels)));
  const choice = el(
    "select",
    { "aria-label": "Message size", onchange: draw },
    rows.map((row) => el("option", {}, atSize(row).trim())),
  );
  const [first] = rows.toSorted(
    (a, b) => hasChanged(b) - hasChanged(a) || Math.abs(b.change) - Math.abs(a.change),
  );
  choice.selectedIndex = rows.indexOf(first);
  draw();
  return metricFigure("trend", ["Trend", rows.length > 1 ? choice : atSize(first)], chart);
}

function verdictTable({ name, unit, rows }, labels) {
  const value = ({ median, count }) => (count ? `${formatValue(median)} ${unit}` : "nothing");
  const line = (row) => {
    const { label, tone } = VERDICTS[row.verdict];
    const cells = [
      value(row.before),
      value(row.after),
      `${row.before.count} and ${row.after.count}`,
      row.change !== null && formatChange(row.change),
      formatInterval(row),
    ];
    return el(
      "tr",
      {},
      el("th", { scope: "row" }, row.size !== null && formatSize(row.size)),
      cells.map((text) => el("td", {}, text)),
      el("td", { class: `signed ${tone}` }, label),
    );
  };
  const headings = ["Bytes", labels.before, labels.after, "Runs", "Change", "Interval", "Verdict"];
  const head = headings.map((text) => el("th", { scope: "col" }, text));
  const table = el(
    "table",
    { "aria-label": `Verdicts on ${name}` },
    el("thead", {}, el("tr", {}, head)),
    el("tbody", {}, rows.map(line)),
  );
  return el("div", { class: "table verdicts" }, table);
}

function metricDetails(group, labels) {
  const sized = group.rows.filter((row) => row.size !== null);
  const curved = sized.length > 1 && sized[0].size !== sized.at(-1).size;
  const figures = [
    curved && beforeAfterFigure(group, sized, labels),
    curved && changeFigure(group, sized),
    trendFigure(group, labels),
  ];
  return el(
    "div",
    {},
    figures.some(Boolean) && el("div", { class: "figures" }, figures),
    verdictTable(group, labels),
  );
}

/** The metrics that have changed come first, and the first few are expanded. */
function metricChangeList({ metricChanges, suite: { properties } }) {
  const { groups, rows, trendsLeftOut } = metricChanges;
  const labels = { before: properties.before || "before", after: properties.after || "after" };
  const changed = (group) => group.rows.some(hasChanged);
  const entry = (group, i) => {
    const verdicts = verdictCounts(group.rows).join(", ") || "same";
    const summary = el("summary", {}, group.name, el("span", { class: "quiet" }, verdicts));
    const open = i === 0 || (i < OPEN_AT_FIRST && changed(group));
    const content = () => metricDetails(group, labels);
    return lazyDetails({ class: "metric-changes" }, summary, content, open);
  };
  const note = (text) => el("p", { class: "quiet" }, text);
  return [
    rows.every(({ verdict }) => verdict === "unknown") &&
      el("p", { class: "undecided" }, "Not enough data to tell a change from noise."),
    groups.toSorted((a, b) => changed(b) - changed(a)).map(entry),
    trendsLeftOut && note("The trends are left out of this page. results.json has them."),
  ];
}
