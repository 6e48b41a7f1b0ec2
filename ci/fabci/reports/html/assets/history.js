// Each case's results and measurements in earlier runs, which history.py encodes.

function attachHistory(history, cases) {
  const bySuite = new Map(
    history.map(([suite, runs, own]) => [
      suite,
      { runs, byName: new Map(own.map(([name, ...rest]) => [name, rest])) },
    ]),
  );
  for (const item of cases) {
    const { runs, byName } = bySuite.get(item.suite.index) ?? {};
    if (!byName?.has(item.name)) continue;
    const [results, series] = byName.get(item.name);
    const run = (number) => {
      const [started, commit, branch, modified] = runs[number];
      return { started, commit, branch, modified };
    };
    item.history = {
      results: results.map(([number, outcome, flaky, duration, reason]) => ({
        ...run(number),
        outcome,
        tone: flaky && outcome === "passed" ? "flaky" : outcome,
        duration,
        reason,
      })),
      trend: (...key) =>
        (series.find((one) => key.every((part, i) => one[i] === part))?.[3] ?? []).map(
          ([number, value]) => ({ ...run(number), value }),
        ),
    };
  }
}

function historySentence({ results }) {
  const [bad, flaky] = [results.filter(isBad), results.filter(({ tone }) => tone === "flaky")];
  const runs = results.length > 1 ? `the last ${results.length} runs` : "the last run";
  const inRuns = ({ length }) => (results.length > 1 ? `in ${length} of ${runs}` : `in ${runs}`);
  const said = bad.length ? `Failed ${inRuns(bad)}` : `No failure in ${runs}`;
  return flaky.length ? `${said}; flaky ${inRuns(flaky)}` : said;
}

/** One sign for each earlier run, the oldest first. */
function historyStrip(history) {
  const sentence = historySentence(history);
  return el(
    "span",
    { class: "strip", role: "img", title: sentence, "aria-label": sentence },
    history.results.map(({ tone }) => el("span", { class: `signed ${tone}` })),
  );
}

function historyTable({ results }) {
  const row = ({ started, commit, branch, modified, outcome, tone, duration, reason }) =>
    el(
      "tr",
      { class: tone },
      el("td", {}, formatInstant(started)),
      el("td", {}, [branch, commit, modified && "(modified)"].filter(Boolean).join(" ")),
      el("td", { class: "signed" }, tone === "flaky" ? "Flaky" : OUTCOMES[outcome]),
      el("td", {}, duration > 0 && formatDuration(duration)),
      el("td", {}, reason),
    );
  const headings = ["Started", "Code", "Outcome", "Time", "Reason"];
  const head = headings.map((text) => el("th", { scope: "col" }, text));
  return el(
    "div",
    { class: "table runs" },
    el("table", {}, el("thead", {}, el("tr", {}, head)), results.toReversed().map(row)),
  );
}

/** A plot for each measurement that earlier runs have too. It starts at the largest change. */
function historyFigures({ measurements, history }) {
  return measurements.map(([name, unit, better, points]) => {
    const rows = [...groupBy(points, ([size]) => size).values()].map(([[size, value]]) => {
      const trend = history.trend(name, unit, size);
      const change = value / trend.at(-1)?.value - 1 || 0;
      return { size, trend, change, after: { median: value, count: 1 } };
    });
    return trendFigure({ name, unit, better, rows }, { after: "this run" });
  });
}

function historyDetails(item) {
  const figures = () => el("div", { class: "figures" }, historyFigures(item));
  const content = () => el("div", {}, figures(), historyTable(item.history));
  const summary = el("summary", {}, "History: ", historySentence(item.history));
  return lazyDetails({ class: "history" }, summary, content, item.measurements.length > 0);
}
