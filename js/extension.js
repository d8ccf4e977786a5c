// Connects the panels to ComfyUI's editor.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addBenchmarkTable } from "./benchmark.js";
import { html } from "./dom.js";
import { Picture } from "./picture.js";
import { addReport, toastNotices } from "./report.js";
import { markReportsEarlier, showResults, storedResult, storeResult, workflowOf } from "./results.js";

const PANELS = {
  AttentionBackendPatch: addReport,
  RaylightAttentionBackend: addReport,
  SlidingTileSettings: (node) => new Picture(node),
  AttentionBenchmark: addBenchmarkTable,
};

function onReport({ detail: report }) {
  storeResult(report.workflow, "AttentionBackendPatch", report.node, report);
  const { workflow, prompt, sliding_tile: run } = report;
  if (run?.settings_node) {
    // One settings node may serve several samplers of a prompt, as in Wan 2.2.
    const earlier = storedResult(workflow, "SlidingTileSettings", run.settings_node);
    const runs = [...(earlier?.prompt === prompt ? earlier.runs : []), run];
    storeResult(workflow, "SlidingTileSettings", run.settings_node, { prompt, runs });
  }
  toastNotices(report.notices);
}

let livePrompt = null;

function onBenchmark({ detail }) {
  livePrompt = detail.prompt;
  storeResult(detail.workflow, "AttentionBenchmark", detail.node, detail.table);
}

/** A benchmark that ComfyUI has cached sends nothing of its own. */
async function onExecuted({ detail }) {
  const table = detail.output?.attention_benchmark?.[0];
  if (!table || detail.prompt_id === livePrompt) return;
  storeResult(await workflowOf(detail.prompt_id), "AttentionBenchmark", detail.node, table);
}

app.registerExtension({
  name: "attention-backends",
  init() {
    document.head.append(html("link", { rel: "stylesheet", href: new URL("panels.css", import.meta.url) }));
    // A sampler whose result ComfyUI has cached sends no report, and the one on show may be for other settings.
    api.addEventListener("execution_start", ({ detail }) => markReportsEarlier(detail.prompt_id));
    api.addEventListener("attention_backends.report", onReport);
    api.addEventListener("attention_backends.benchmark", onBenchmark);
    api.addEventListener("executed", onExecuted);
  },
  nodeCreated: (node) => void PANELS[node.comfyClass]?.(node),
  afterConfigureGraph: () => showResults(),
});
