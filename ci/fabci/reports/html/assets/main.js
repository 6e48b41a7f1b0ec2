// Starts the page.

function main() {
  setUpTheme();
  const report = readReport();
  const list = new CaseList(report);
  showOmissions(report);
  showMatrix(report, list);
  showHosts(list);
  showHeatMaps(report, list);
  showTimeline(report, list);
  showPlots(report);
  byId("navigation").hidden = false;
  byId("no-script").remove();
  followLinks(report, list);
}

main();
