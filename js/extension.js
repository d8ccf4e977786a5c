// Connects the panels to ComfyUI's editor.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addBenchmarkTable } from "./benchmark.js";
import { html } from "./dom.js";
import { Picture } from "./picture.js";
import { addReport, toastNotices } from "./report.js";
import { showResults, storeResult } from "./results.js";

const PANELS = {
  AttentionBackendPatch: addReport,
  SlidingTileSettings: (node) => new Picture(node),
  AttentionBenchmark: addBenchmarkTable,
};

function onReport({ detail: report }) {
  storeResult(report.workflow, "AttentionBackendPatch", report.node, report);
  const sparse = report.sliding_tile;
  if (sparse?.settings_node) storeResult(report.workflow, "SlidingTileSettings", sparse.settings_node, sparse);
  toastNotices(report.notices);
}

function onExecuted({ detail }) {
  const table = detail.output?.attention_benchmark?.[0];
  if (table) storeResult(null, "AttentionBenchmark", detail.display_node ?? detail.node, table);
}

app.registerExtension({
  name: "attention-backends",
  init() {
    document.head.append(html("link", { rel: "stylesheet", href: new URL("panels.css", import.meta.url) }));
    api.addEventListener("attention_backends.report", onReport);
    api.addEventListener("executed", onExecuted);
  },
  nodeCreated: (node) => void PANELS[node.comfyClass]?.(node),
  afterConfigureGraph: () => showResults(),
});
