// Connects the panels to ComfyUI's editor.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addBenchmarkTable } from "./benchmark.js";
import { html } from "./dom.js";
import { Picture } from "./picture.js";
import { addReport, toastNotices } from "./report.js";
import { amendResults, showResults, storeResult } from "./results.js";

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

let livePrompt = null;

function onBenchmark({ detail }) {
  livePrompt = detail.prompt;
  storeResult(detail.workflow, "AttentionBenchmark", detail.node, detail.table);
}

/** A benchmark that ComfyUI has cached sends nothing of its own, and this event names no workflow. */
function onExecuted({ detail }) {
  const table = detail.output?.attention_benchmark?.[0];
  if (table && detail.prompt_id !== livePrompt) storeResult(null, "AttentionBenchmark", detail.node, table);
}

app.registerExtension({
  name: "attention-backends",
  init() {
    document.head.append(html("link", { rel: "stylesheet", href: new URL("panels.css", import.meta.url) }));
    // A sampler whose result ComfyUI has cached sends no report, and the one on show may be for other settings.
    api.addEventListener("execution_start", () => amendResults("AttentionBackendPatch", { isEarlier: true }));
    api.addEventListener("attention_backends.report", onReport);
    api.addEventListener("attention_backends.benchmark", onBenchmark);
    api.addEventListener("executed", onExecuted);
  },
  nodeCreated: (node) => void PANELS[node.comfyClass]?.(node),
  afterConfigureGraph: () => showResults(),
});
