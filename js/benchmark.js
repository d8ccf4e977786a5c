// The panel of Attention Benchmark.

import { html } from "./dom.js";
import { Panel } from "./panel.js";
import { copyButton, row } from "./parts.js";
import { ageMark, watchResults } from "./results.js";
import { rowNotes, timedTable } from "./timed_table.js";

const MAX_HEIGHT = 760;

export function addBenchmarkTable(node) {
  const panel = new Panel(node, "benchmark", { width: 520, height: 34 });
  panel.show(html("p", { class: "ab-quiet" }, "Run to time every backend on this model and size."));
  watchResults(node, (results, isEarlier) => {
    const table = results.at(-1).data;
    panel.show(
      isEarlier && ageMark(),
      row(html("p", { class: "ab-title" }, table.title), copyButton("Copy table", table.text)),
      html("p", { class: "ab-quiet", role: "status" }, table.subtitle),
      ...timedTable(table),
      table.advice && html("p", { class: "ab-advice" }, table.advice),
      table.rows.length && rowNotes(table.rows),
    );
    panel.grow(MAX_HEIGHT);
  });
}
