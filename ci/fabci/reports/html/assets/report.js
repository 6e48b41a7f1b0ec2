// Reads the embedded data, whose layout data.py describes.

const OUTCOMES = { failed: "Failed", error: "Error", passed: "Passed", skipped: "Skipped" };

const isBad = (item) => item.outcome === "failed" || item.outcome === "error";
const nowPasses = (item) => item.knownFailure && item.outcome === "passed";
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

function readMetricChanges([series, runs, trendsLeftOut]) {
  const side = ([median, least, most, count = 0]) => ({ median, least, most, count });
  const row = ([size, verdict, before, after, change, low, high, trend]) => ({
    size,
    verdict,
    before: side(before),
    after: side(after),
    change,
    low,
    high,
    trend: trend.map(([run, value]) => ({ started: runs[run][0], commit: runs[run][1], value })),
  });
  const groups = series.map(([name, unit, better, rows]) => ({
    name,
    unit,
    better,
    rows: rows.map(row).sort((a, b) => a.size - b.size),
  }));
  return { groups, rows: groups.flatMap(({ rows }) => rows), trendsLeftOut };
}

function readCase([brief, details, measurements, metricChanges], { suites, cells, groups }) {
  const [suite, outcome, name, reason, started, duration, infrastructure, knownFailure] = brief;
  const [placement, flaky = false, attempts = 1] = brief.slice(8);
  const [reproduce = "", outputs = [], textLeftOut = false, ...earlier] = details ?? [];
  return {
    suite: suites[suite],
    role: placement.role ?? suites[suite].role,
    cell: cells[placement.cell ?? suites[suite].cell],
    group: groups[placement.group],
    hosts: placement.hosts ?? [],
    outcome,
    name,
    reason,
    started: started ?? 0,
    duration: Math.max(0, duration),
    infrastructure: Boolean(infrastructure),
    knownFailure,
    reproduce,
    outputs,
    flaky: Boolean(flaky),
    attempts,
    earlier: earlier.map(([outcome, reason, duration, outputs]) => ({
      outcome,
      reason,
      duration,
      outputs,
    })),
    metricChanges: metricChanges && readMetricChanges(metricChanges),
    measurements: measurements ?? [],
    textLeftOut: Boolean(textLeftOut),
    detailsLeftOut: details === null,
    measurementsLeftOut: measurements === null || metricChanges === null,
  };
}

/** Failures are in the order of their groups, which has causes before what follows from them. */
function compareCases(a, b) {
  const rank = (item) => {
    if (isBad(item)) return item.group ? 0 : 1;
    if (item.flaky || nowPasses(item)) return 2;
    if (item.knownFailure) return 3;
    return item.outcome === "passed" ? 4 : 5;
  };
  const byGroup = a.group && b.group ? a.group.index - b.group.index : 0;
  return rank(a) - rank(b) || byGroup || a.suite.index - b.suite.index;
}

/** Returns the suites, the cells with their grid, and the cases, with the failed ones first. */
function readReport() {
  const data = JSON.parse(byId("data").textContent);
  byId("data").remove();
  const numbered = (items) => items.map((item, index) => ({ ...item, index }));
  const [suites, cells, groups] = [data.suites, data.cells, data.groups].map(numbered);
  for (const suite of suites) suite.total = sum(Object.values(suite.counts));
  const cases = data.cases.map((row) => readCase(row, { suites, cells, groups }));
  cases.sort(compareCases);
  attachHistory(data.history, cases);
  return { suites, cells, grid: data.grid, cases };
}
