// The results by host, which show a node that fails what passes on the others.

const HOSTS_AT_FIRST = 24;
const ROLES = ["test", "comparison", "build", "job"];

/** Words a host's results as counts.py words a cell's. */
function hostResult(cases) {
  const WORDS = { failed: "failed", error: "in error", passed: "passed", skipped: "skipped" };
  const byRole = groupBy(cases, (item) => item.role);
  const parts = ROLES.filter((role) => byRole.has(role)).map((role) => {
    const byOutcome = groupBy(byRole.get(role), (item) => item.outcome);
    const found = Object.keys(WORDS).filter((outcome) => byOutcome.has(outcome));
    const phrase = (outcome, i) => {
      const { length } = byOutcome.get(outcome);
      return `${i ? formatCount(length) : counted(length, role)} ${WORDS[outcome]}`;
    };
    return { tone: found[0], line: found.map(phrase).join(", ") };
  });
  parts.sort(worstFirst);
  return { tone: parts[0].tone, lines: parts.map(({ line }) => line) };
}

/** Returns each host with its cases, those with the largest share of failures first. */
function casesByHost(cases) {
  const pairs = cases.flatMap((item) => item.hosts.map((host) => [host, item]));
  const natural = new Intl.Collator("en", { numeric: true }).compare;
  return [...groupBy(pairs, ([host]) => host)]
    .map(([name, own]) => ({ name, cases: own.map(([, item]) => item) }))
    .map((host) => ({ ...host, share: host.cases.filter(isBad).length / host.cases.length }))
    .sort((a, b) => b.share - a.share || natural(a.name, b.name));
}

function showHosts(list) {
  const { hosts } = list;
  if (hosts.length < 2) return;
  const draw = (most) => {
    const tile = ({ name, cases }) =>
      resultButton(name, hostResult(cases), ["place", `host ${name}`], list);
    setChildren(byId("host-tiles"), hosts.slice(0, most).map(tile));
    byId("more-hosts").hidden = hosts.length <= most;
  };
  byId("more-hosts").textContent = `Show all ${counted(hosts.length, "host")}`;
  byId("more-hosts").addEventListener("click", () => draw(Infinity));
  draw(HOSTS_AT_FIRST);
  showSection("hosts");
}
