// Sorts measurements into one plot per case name and unit, and draws a few plots at a time.

const PLOTS_AT_A_TIME = 12;
// runfabtests.sh puts the provider in each name, so one converted log may hold several.
const PROVIDER = / -p "([^"]+)"/;

const providerOf = (item) => PROVIDER.exec(item.name)?.[1];
const sharedName = (item) => item.name.replace(PROVIDER, "");
const sourceOf = (item) => JSON.stringify([item.suite.index, providerOf(item)]);

/** Points without a size are kept apart, because they have no place on a size axis. */
function collectSeries(cases) {
  return cases.flatMap((item) =>
    item.measurements.flatMap(([name, unit, better, all]) =>
      [...groupBy(all, ([size]) => size !== null)].map(([sized, points]) => ({
        item,
        name,
        unit,
        better,
        sized,
        points: points.sort(([a], [b]) => a - b),
      })),
    ),
  );
}

/** Returns a name for an axis that several measurements share, such as "bandwidth". */
function quantityName(names, unit) {
  if (names.length === 1) return names[0];
  const lastWords = new Set(names.map((name) => name.split(" ").at(-1)));
  if (lastWords.size === 1) return [...lastWords][0];
  if (/^[nuµm]?s(ec)?$/.test(unit)) return "time";
  return /b(ytes?|its?)?\/s/i.test(unit) ? "bandwidth" : "value";
}

/** Each suite and provider has the same style in every plot. Dashes tell metrics apart. */
function describePlot(series, styles) {
  const [{ item, unit, better, sized }] = series;
  const names = [...new Set(series.map(({ name }) => name))];
  const oneSuite = series.every((one) => one.item.suite === item.suite);
  const oneProvider = series.every((one) => providerOf(one.item) === providerOf(item));
  const what = quantityName(names, unit);
  const quantity = unit ? `${what} (${unit})` : what;
  const styled = series.map((one) => {
    const nth = names.indexOf(one.name);
    const provider = !oneProvider && providerOf(one.item);
    const source = [!(oneSuite && provider) && one.item.suite.name, provider]
      .filter(Boolean)
      .join(", ");
    return {
      ...one,
      label: names.length === 1 ? source : `${source}: ${one.name}`,
      styleIndex:
        oneSuite && oneProvider && names.length > 1 ? nth : styles.get(sourceOf(one.item)),
      dash: nth,
    };
  });
  return {
    name: oneProvider ? item.name : sharedName(item),
    unit,
    better,
    quantity,
    axis: `${quantity}, ${better} is better`,
    series: styled,
    curved: sized && series.some(({ points }) => points[0][0] !== points.at(-1)[0]),
  };
}

function plotFigure(plot) {
  return el(
    "figure",
    { class: "panel" },
    el("figcaption", {}, el("h3", {}, plot.name)),
    plot.curved ? curves(plot) : bars(plot),
  );
}

function showPlots({ cases }) {
  // A heat map already shows the figures of every link.
  const measured = cases.filter((item) => item.measurements.length && !item.suite.heat_map);
  if (!measured.length) return;
  measured.sort((a, b) => a.suite.index - b.suite.index);
  const styles = new Map([...new Set(measured.map(sourceOf))].map((source, i) => [source, i]));
  const keyOf = ({ item, unit, better, sized }) =>
    JSON.stringify([sharedName(item), unit, better, sized]);
  const plots = [...groupBy(collectSeries(measured), keyOf).values()]
    .map((series) => describePlot(series, styles))
    .sort((a, b) => b.curved - a.curved);

  const figures = byId("figures");
  let matching;
  const drawMore = () => {
    const drawn = figures.children.length;
    figures.append(...matching.slice(drawn, drawn + PLOTS_AT_A_TIME).map(plotFigure));
    const more = figures.children.length < matching.length;
    byId("more-plots").hidden = !more;
    byId("plot-count").textContent =
      (more ? `${formatCount(figures.children.length)} of ` : "") +
      counted(matching.length, "plot");
  };
  const filter = () => {
    const terms = searchTerms(byId("plot-search").value);
    matching = plots.filter((plot) => {
      plot.searchable ??= [plot.name, plot.quantity, ...plot.series.map(({ label }) => label)]
        .join("\n")
        .toLowerCase();
      return terms.every((term) => plot.searchable.includes(term));
    });
    figures.replaceChildren();
    drawMore();
  };
  byId("plot-search").addEventListener("input", filter);
  byId("more-plots").addEventListener("click", drawMore);
  filter();
  showSection("plots");
}
