// On Load Sliding Tile Strategy: where its files go and where they come from. The editor's own error says neither.

import { html } from "./dom.js";
import { Panel } from "./panel.js";

export function addStrategyHint(node) {
  new Panel(node, "strategy", { width: 400, height: 84 }).show(
    html("p", {}, "Put the file in ComfyUI/models/attention_strategies, and press R."),
    html(
      "p",
      { class: "ab-quiet" },
      "Get it from FastVideo's repository: assets, on the branch sta_do_not_delete. ",
      "Or unlink this node: auto windows need no file.",
    ),
  );
}
