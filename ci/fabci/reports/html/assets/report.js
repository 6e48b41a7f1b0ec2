// Reads the embedded data, which data.py and rows.py write.

const OUTCOMES = { failed: "Failed", error: "Error", passed: "Passed", skipped: "Skipped" };

const isBad = (item) => item.outcome === "failed" || item.outcome === "error";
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

function readCase([brief, details, measurements], suites) {
  const [suite, outcome, name, reason, started, duration, infrastructure, knownFailure] = brief;
  const [reproduce = "", outputs = [], textLeftOut = false] = details ?? [];
  return {
    suite: suites[suite],
    outcome,
    name,
    reason,
    started: started ?? 0,
    duration: Math.max(0, duration),
    infrastructure: Boolean(infrastructure),
    knownFailure,
    reproduce,
    outputs,
    measurements: measurements ?? [],
    textLeftOut: Boolean(textLeftOut),
    detailsLeftOut: details === null,
    measurementsLeftOut: measurements === null,
  };
}

function urgency(item) {
  if (isBad(item)) return item.infrastructure ? 1 : 0;
  if (item.knownFailure) return 2;
  return item.outcome === "passed" ? 3 : 4;
}

/** The cases come back with failures first. */
function readReport() {
  const data = JSON.parse(byId("data").textContent);
  byId("data").remove();
  const suites = data.suites.map((suite, index) => ({
    ...suite,
    index,
    total: sum(Object.values(suite.counts)),
  }));
  const cases = data.cases.map((row) => readCase(row, suites));
  cases.sort((a, b) => urgency(a) - urgency(b) || a.suite.index - b.suite.index);
  return { suites, cases };
}
