// A display-only area at the bottom of a node, in the canvas and the Vue renderer alike.

import { app } from "../../scripts/app.js";
import { html } from "./dom.js";

const MARGIN = 8;

export class Panel {
  /** `height` is the least, in pixels. `width` is for a new node: a loaded workflow restores the size that it saved. */
  constructor(node, name, { width, height }) {
    this.node = node;
    this.height = height;
    this.content = html("div", { class: `ab-content ab-${name}`, tabindex: -1, "data-capture-wheel": true });
    this.frame = html("div", { class: "ab-panel", style: `min-height: ${height}px` }, this.content);
    this.frame.onwheel = (event) => this.zoomUnlessScrolling(event);
    const widget = node.addDOMWidget(`attention_${name}`, "attention_panel", this.frame, {
      serialize: false, // keeps it out of the prompt
      hideInPanel: true, // the side panel would take the element away from the node
      margin: MARGIN,
      getMinHeight: () => this.height + 2 * MARGIN,
    });
    widget.serialize = false; // keeps it out of the saved workflow
    node.setSize([Math.max(node.size[0], width), node.size[1]]);
    node.expandToFitContent();
    after(node, "onAdded", () => requestAnimationFrame(() => this.replaceLeftover()));
  }

  /** An undo rebuilds the node, but the Vue renderer keeps the old node's element on screen. */
  replaceLeftover() {
    if (!this.node.graph || this.node.graph !== app.canvas.graph) return;
    const shown = document.querySelector(`.lg-node[data-node-id="${CSS.escape(this.node.id)}"] .ab-panel`);
    if (shown && shown !== this.frame) shown.replaceWith(this.frame);
  }

  show(...children) {
    this.content.replaceChildren(...children.filter(Boolean));
  }

  /** Makes room for the content, up to `limit` pixels. What is left over scrolls. */
  grow(limit) {
    // A node that is off screen or zoomed out has no size yet; the observer waits until it has.
    this.observer?.disconnect();
    this.observer = new ResizeObserver(() => {
      if (!this.content.clientWidth) return;
      this.observer.disconnect();
      if (this.overflows) requestAnimationFrame(() => this.resize(Math.min(this.content.scrollHeight, limit)));
    });
    this.observer.observe(this.content);
  }

  resize(height) {
    this.height = height;
    this.frame.style.minHeight = `${height}px`; // the Vue renderer sizes the node by this
    if (!LiteGraph.vueNodesMode) this.node.expandToFitContent();
    this.node.setDirtyCanvas(true, true);
  }

  get overflows() {
    return this.content.scrollHeight > this.content.clientHeight;
  }

  zoomUnlessScrolling(event) {
    if (this.overflows && !event.ctrlKey) return;
    event.preventDefault();
    app.canvas.processMouseWheel(event);
  }
}

/** Runs `listener` after whatever `owner[name]` already does. */
export function after(owner, name, listener) {
  const earlier = owner[name];
  owner[name] = function (...args) {
    const result = earlier?.apply(this, args);
    listener();
    return result;
  };
}
