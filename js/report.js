// The after-run report on Attention Backend, and a toast for what the user would not expect.

import { app } from "../../scripts/app.js";
import { addPanel, html, widen } from "./dom.js";
import { watchResults } from "./results.js";

const TOAST_MS = 15000;
const toastsOnScreen = new Set();

/** Two samplers or a batch of prompts repeat a notice; it is shown once while its toast lasts. */
export function toastNotices(notices) {
  for (const detail of notices.filter((notice) => !toastsOnScreen.has(notice))) {
    toastsOnScreen.add(detail);
    setTimeout(() => toastsOnScreen.delete(detail), TOAST_MS);
    app.extensionManager.toast.add({ severity: "warn", summary: "Attention Backend", detail, life: TOAST_MS });
  }
}

/** A line of the report, which reads "topic: finding" or is a plain sentence. */
function fact(line, notices) {
  if (notices.some((notice) => line.includes(notice))) return html("p", { class: "ab-notice" }, line);
  const [, topic, finding] = line.match(/^([^.]*?: )?(.*)$/s);
  return html("p", {}, topic && html("span", { class: "ab-quiet" }, topic), finding);
}

export function addReport(node) {
  const panel = addPanel(node, "report", 34);
  panel.append(html("p", { class: "ab-quiet" }, "What ran appears here after sampling."));
  widen(node, 400);
  watchResults(node, ({ text, notices }) => {
    const [headline, ...facts] = text.split("\n");
    panel.replaceChildren(html("p", { class: "ab-title" }, headline), ...facts.map((line) => fact(line, notices)));
    panel.fitContent(260);
  });
}
