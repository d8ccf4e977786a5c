// The Attention Benchmark node's table, with a bar for each time. The server words every figure.

import { addPanel, html, widen } from "./dom.js";
import { watchResults } from "./results.js";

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
  const panel = addPanel(node, "benchmark", 34);
  panel.append(html("p", { class: "ab-quiet" }, "Run to time every backend on this model and size."));
  widen(node, 520);
  watchResults(node, ({ title, subtitle, columns, rows }) => {
    const timed = rows.filter((row) => row.seconds !== null);
    const slowest = Math.max(...timed.map((row) => row.seconds));
    const header = html("tr", { class: "ab-quiet" }, ["", "", ...columns].map((name) => html("td", {}, name)));
    const notes = rows.map((row) => [
      html("dt", {}, row.name),
      html("dd", {}, row.seconds === null && html("b", {}, "Not run. "), row.note),
    ]);
    panel.replaceChildren(
      html("p", { class: "ab-title" }, title),
      html("p", { class: "ab-quiet" }, subtitle),
      html("table", {}, header, timed.map((row) => timedRow(row, slowest))),
      html("dl", { class: "ab-quiet" }, ...notes),
    );
    panel.fitContent(460);
  });
}
