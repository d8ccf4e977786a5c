// The Attention Benchmark node's table, with a bar for each time. The server words every figure.

import { html } from "./dom.js";
import { Panel } from "./panel.js";
import { watchResults } from "./results.js";

const MAX_HEIGHT = 600;

function timedRow(row, slowest) {
  const bar = html("i", { class: `ab-bar ab-${row.kind}`, style: `width: ${(100 * row.seconds) / slowest}%` });
  return html(
    "tr",
    {},
    html("th", { scope: "row" }, row.name),
    html("td", { class: "ab-bar-cell" }, bar),
    row.figures.map((figure) => html("td", {}, figure)),
  );
}

export function addBenchmarkTable(node) {
  const panel = new Panel(node, "benchmark", { width: 520, height: 34 });
  panel.show(html("p", { class: "ab-quiet" }, "Run to time every backend on this model and size."));
  watchResults(node, ({ title, subtitle, columns, rows }) => {
    const timed = rows.filter((row) => row.seconds !== null);
    const slowest = Math.max(...timed.map((row) => row.seconds));
    const header = html("tr", { class: "ab-quiet" }, ["", "", ...columns].map((name) => html("td", {}, name)));
    const notes = rows.map((row) => [
      html("dt", {}, row.name),
      html("dd", {}, row.seconds === null && html("b", {}, "Not run. "), row.note),
    ]);
    panel.show(
      html("p", { class: "ab-title" }, title),
      html("p", { class: "ab-quiet", role: "status" }, subtitle),
      timed.length && html("table", {}, header, timed.map((row) => timedRow(row, slowest))),
      rows.length && html("dl", { class: "ab-quiet" }, ...notes),
    );
    panel.grow(MAX_HEIGHT);
  });
}
