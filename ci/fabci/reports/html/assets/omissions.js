// Says what the page leaves out to stay small.

function showOmissions({ suites, cases }) {
  const howMany = (test) => cases.filter(test).length;
  const missing = sum(suites.map((suite) => suite.total)) - cases.length;
  const missingBad = sum(suites.map(({ counts }) => counts.failed + counts.error)) - howMany(isBad);
  const which = missingBad ? `${formatCount(missingBad)} of them` : "none of them";
  const parts = [
    [missing, (n) => `${n} (${which} failed or in error)`],
    [howMany((item) => item.textLeftOut), (n) => `the log text of ${n}`],
    [howMany((item) => item.detailsLeftOut), (n) => `the commands and output of ${n}`],
    [howMany((item) => item.measurementsLeftOut), (n) => `the measurements of ${n}`],
  ]
    .filter(([count]) => count)
    .map(([count, phrase]) => phrase(counted(count, "case")));
  if (!parts.length) return;
  byId("omissions").hidden = false;
  byId("omissions").textContent =
    `To stay small, this page leaves out ${parts.join("; ")}. The totals and the matrix count ` +
    "every case. Search, hosts, timeline and plots cover only what is here. results.json has everything.";
}
