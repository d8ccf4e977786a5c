// The after-run report on Attention Backend, and a toast for what the user would not expect.

import { app } from "../../scripts/app.js";
import { html } from "./dom.js";
import { Panel } from "./panel.js";
import { watchResults } from "./results.js";

const TOAST_MS = 15000;
const MAX_HEIGHT = 300;
const NO_REPORT = "What ran appears here after sampling. A run that ComfyUI answers from its cache samples nothing.";
const toastsOnScreen = new Set();

/** Two samplers or a batch of prompts repeat a notice; it is shown once while its toast lasts. */
export function toastNotices(notices) {
  for (const detail of notices.filter((notice) => !toastsOnScreen.has(notice))) {
    toastsOnScreen.add(detail);
    setTimeout(() => toastsOnScreen.delete(detail), TOAST_MS);
    app.extensionManager.toast.add({ severity: "warn", summary: "Attention Backend", detail, life: TOAST_MS });
  }
}

const warning = (sentence) => html("p", { class: "ab-notice" }, sentence);
const fact = ({ topic, finding }) => html("p", {}, topic && html("span", { class: "ab-quiet" }, `${topic}: `), finding);

function samplerRun({ headline, notices, facts }) {
  return html("section", {}, html("p", { class: "ab-title" }, headline), notices.map(warning), facts.map(fact));
}

export function addReport(node) {
  const panel = new Panel(node, "report", { width: 400, height: 48 });
  panel.show(html("p", { class: "ab-quiet" }, NO_REPORT));
  watchResults(node, ({ runs, isEarlier }) => {
    const age = isEarlier && html("p", { class: "ab-quiet ab-age" }, "From an earlier run");
    panel.show(age, ...runs.map(samplerRun));
    panel.grow(MAX_HEIGHT);
  });
}
