// A table of times from the benchmark or from `compare`, with a bar for each. The server words every figure.

import { html } from "./dom.js";

function timedRow(row, slowest, colour) {
  const style = `width: ${(100 * row.seconds) / slowest}%; ${colour ? `background: ${colour}` : ""}`;
  const bar = html("i", { class: `ab-bar ab-${row.kind}`, style });
  return html(
    "tr",
    { title: row.note, "aria-current": row.is_current },
    html("th", { scope: "row" }, row.label),
    html("td", { class: "ab-bar-cell" }, bar),
    row.figures.map((figure) => html("td", {}, figure)),
  );
}

/** `colourOf(row)` lets the bars match a chart. */
export function timedTable({ columns, rows, legend }, colourOf) {
  const timed = rows.filter((row) => row.seconds !== null);
  if (!timed.length) return [];
  const slowest = Math.max(...timed.map((row) => row.seconds));
  const header = html("tr", { class: "ab-quiet" }, ["", "", ...columns].map((name) => html("td", {}, name)));
  const body = timed.map((row) => timedRow(row, slowest, colourOf?.(row)));
  return [html("table", {}, header, body), html("p", { class: "ab-quiet" }, legend)];
}

/** What computed each row, or why nothing did. */
export function rowNotes(rows) {
  return html("dl", { class: "ab-quiet" }, ...rows.map((row) => [html("dt", {}, row.name), html("dd", {}, row.note)]));
}
