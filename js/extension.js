// Connects the panels to ComfyUI's editor.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addAdaptivePicture } from "./adaptive_picture.js";
import { addBenchmarkTable } from "./benchmark.js";
import { html } from "./dom.js";
import { after } from "./panel.js";
import { Picture } from "./picture.js";
import { addReport, toastNotices } from "./report.js";
import { fetchResults, showResultsSoon } from "./results.js";
import { addStrategyHint } from "./strategy_hint.js";

const PANELS = {
  AttentionBackendPatch: addReport,
  RaylightAttentionBackend: addReport,
  AdaptiveSparseSettings: addAdaptivePicture,
  SlidingTileSettings: (node) => new Picture(node),
  SlidingTileStrategy: addStrategyHint,
  AttentionBenchmark: addBenchmarkTable,
};
// A prompt that ComfyUI answers from its cache sends nothing of ours, and another client may have run it.
const RESULT_EVENTS = [
  ...["attention_backends.report", "attention_backends.benchmark"],
  ...["execution_success", "execution_error", "reconnected"],
];

app.registerExtension({
  name: "attention-backends",
  init() {
    document.head.append(html("link", { rel: "stylesheet", href: new URL("panels.css", import.meta.url) }));
    for (const name of RESULT_EVENTS) {
      api.addEventListener(name, ({ detail }) => fetchResults(detail?.prompt ?? detail?.prompt_id));
    }
    api.addEventListener("attention_backends.report", ({ detail }) => toastNotices(detail.notices));
    api.addEventListener("graphChanged", showResultsSoon);
    api.addEventListener("promptQueued", showResultsSoon); // the editor has moved the seeds on
  },
  setup: () => fetchResults(),
  nodeCreated(node) {
    if (!(node.comfyClass in PANELS)) return;
    PANELS[node.comfyClass](node);
    after(node, "onAdded", showResultsSoon);
    for (const widget of node.widgets) after(widget, "callback", showResultsSoon);
  },
  afterConfigureGraph: showResultsSoon,
});
