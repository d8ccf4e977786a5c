// The after-run report on Attention Backend, and a toast for what the user would not expect.

import { app } from "../../scripts/app.js";
import { comparison } from "./comparison.js";
import { html } from "./dom.js";
import { Panel } from "./panel.js";
import { ageMark, watchResults } from "./results.js";

const TOAST_MS = 15000;
const MAX_HEIGHT = 340;
const MAX_HEIGHT_WITH_CHART = 1000;
const NO_REPORT = "After sampling, this shows what ran, the time that it saved and the error that it cost.";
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

function samplerRun({ headline, verdict, notices, facts }) {
  const opening = [html("p", { class: "ab-title" }, verdict || headline), verdict && fact({ finding: headline })];
  return html("section", {}, opening, notices.map(warning), facts.map(fact));
}

export function addReport(node) {
  const panel = new Panel(node, "report", { width: 400, height: 48 });
  panel.show(html("p", { class: "ab-quiet" }, NO_REPORT));
  watchResults(node, (results, isEarlier) => {
    const sections = results.flatMap(({ data }) => [samplerRun(data.run), data.compare && comparison(data.compare)]);
    panel.show(isEarlier && ageMark(), ...sections);
    panel.grow(results.some(({ data }) => data.compare) ? MAX_HEIGHT_WITH_CHART : MAX_HEIGHT);
  });
}
