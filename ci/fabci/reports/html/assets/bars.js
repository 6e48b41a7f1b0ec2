// A bar chart, for measurements that make no curve because they have at most one message size.

const MOST_BARS = 500;

function bars(plot) {
  const values = plot.series.flatMap((series) => series.points.map((point) => [series, ...point]));
  const [, largest] = extent(values.map(([, , value]) => value));
  const row = ([series, size, value]) => {
    const width = percent(value > 0 ? value / largest : 0);
    return el(
      "tr",
      {},
      el("th", { scope: "row" }, series.label, size !== null && `, ${counted(size, "byte")}`),
      el("td", {}, `${formatValue(value)} ${plot.unit}`),
      el(
        "td",
        { class: colourClass(series), "aria-hidden": true },
        svg("svg", { width: "100%", height: 10 }, svg("rect", { width, height: 10 })),
      ),
    );
  };
  const table = el(
    "table",
    { "aria-label": plot.axis },
    el("tbody", {}, values.slice(0, MOST_BARS).map(row)),
  );
  const more = values.length - MOST_BARS;
  return [
    el("p", { class: "quiet" }, plot.axis),
    el("div", { class: "table bars" }, table),
    more > 0 && el("p", { class: "quiet" }, `results.json has ${formatCount(more)} more.`),
  ];
}
