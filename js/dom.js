// Builders for elements. Children are appended as nodes or as text, never parsed, so typed markup stays text.

const MARGIN = 8;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const percent = (share) => `${Number((100 * share).toPrecision(share < 0.1 ? 2 : 3))}%`;

/**
 * Adds a display-only widget as the node's last, at least `height` pixels tall, and returns the element to fill.
 * Content that needs more scrolls, until the element's `fitContent(limit)` makes room for it.
 */
export function addPanel(node, name, height) {
  const content = html("div", { class: `ab-content ab-${name}` });
  const frame = html("div", { class: "ab-panel", style: `min-height: ${height}px` }, content);
  const widget = node.addDOMWidget(`attention_${name}`, "attention_panel", frame, {
    serialize: false, // keeps it out of the prompt
    margin: MARGIN,
    getMinHeight: () => height + 2 * MARGIN,
  });
  widget.serialize = false; // keeps it out of the saved workflow

  content.fitContent = (limit) => {
    // A node that is off screen or zoomed out has no size yet; the observer waits until it has.
    const observer = new ResizeObserver(() => {
      if (!content.clientWidth) return;
      observer.disconnect();
      if (content.scrollHeight <= content.clientHeight) return;
      height = Math.min(content.scrollHeight, limit);
      requestAnimationFrame(() => (frame.style.minHeight = `${height}px`));
      node.setDirtyCanvas(true, true);
    });
    observer.observe(content);
  };
  return content;
}

/** Gives a new node room for its panel. A loaded workflow then restores the size that it saved. */
export function widen(node, width) {
  node.setSize([Math.max(node.size[0], width), Math.max(node.size[1], node.computeSize()[1])]);
}

/** Runs `listener` after whatever `owner[name]` already does. */
export function after(owner, name, listener) {
  const earlier = owner[name];
  owner[name] = function (...args) {
    const result = earlier?.apply(this, args);
    listener(...args);
    return result;
  };
}
