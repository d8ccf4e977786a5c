// Draws a tiled grid as a row of frames, one for each tile along time, with one query tile and its window.

import { svg } from "./dom.js";

const ASPECT = 2.1; // of the area that the frames fill, in a node of the usual size
const MAX_LABELLED_FRAMES = 12;

/** Where tiles begin on an axis, then where the last one ends. */
const tileEdges = (size, step) => [...Array.from({ length: Math.ceil(size / step) }, (_, i) => i * step), size];

/** The number of columns that makes the frames largest. */
function bestColumns(frames, width, height) {
  const span = (columns) => Math.max(columns * width, Math.ceil(frames / columns) * height * ASPECT);
  return Array.from({ length: frames }, (_, i) => i + 1).reduce((best, n) => (span(n) < span(best) ? n : best));
}

/**
 * `head` is a window as the server describes it, or undefined for tiles alone. `focus` is the query's place as a
 * share of each axis, so that it outlasts a change of grid; pointing at a tile moves it.
 */
export function drawTileGrid({ grid, tile }, head, focus) {
  const edges = grid.map((size, axis) => tileEdges(size, tile[axis]));
  const [times, rows, columns] = edges;
  const [, height, width] = grid;
  const frameCount = times.length - 1;
  const across = bestColumns(frameCount, width, height);
  const down = Math.ceil(frameCount / across);
  const gap = 0.025 * Math.max(across * width, down * height * ASPECT); // about ten pixels, whatever the grid
  const labelHeight = frameCount <= MAX_LABELLED_FRAMES ? 1.4 * gap : 0;
  const [stepX, stepY] = [width + gap, height + gap / 2 + labelHeight];
  const lines = [
    ...rows.slice(1, -1).map((y) => `M0 ${y}H${width}`),
    ...columns.slice(1, -1).map((x) => `M${x} 0V${height}`),
  ].join("");

  const cover = (box, isShown, [, row, column], [, tall, wide]) => {
    const [x, y] = [columns[column], rows[row]];
    const place = { x, y, width: columns[column + wide] - x, height: rows[row + tall] - y };
    for (const [name, value] of Object.entries(place)) box.setAttribute(name, isShown ? value : 0);
  };

  const markWindow = () => {
    const query = focus.map((share, axis) => edges[axis].findLastIndex((edge) => edge <= share * grid[axis]));
    const start = query.map((index, axis) => head.starts[axis][index]);
    frames.forEach(({ windowBox, queryBox }, time) => {
      cover(windowBox, time >= start[0] && time < start[0] + head.extent[0], start, head.extent);
      cover(queryBox, time === query[0], query, [1, 1, 1]);
    });
  };

  const frames = times.slice(0, -1).map((first, time) => {
    const area = svg("rect", { class: "ab-far", width, height });
    const windowBox = svg("rect", { class: "ab-window" });
    const queryBox = svg("rect", { class: "ab-query" });
    const onpointermove = (event) => {
      if (!head) return;
      const box = area.getBoundingClientRect();
      const [y, x] = [(event.clientY - box.y) / box.height, (event.clientX - box.x) / box.width];
      const shares = [(first + 0.5) / grid[0], y, x];
      shares.forEach((share, axis) => (focus[axis] = Math.min(Math.max(share, 0), 0.9999)));
      markWindow();
    };
    const transform = `translate(${(time % across) * stepX} ${Math.floor(time / across) * stepY})`;
    const last = times[time + 1] - 1;
    const span = last > first ? `${first}–${last}` : first;
    const label = labelHeight && svg("text", { y: -0.4 * gap, "font-size": gap }, `time ${span}`);
    const parts = [label, area, windowBox, queryBox, svg("path", { class: "ab-lines", d: lines })];
    return { windowBox, queryBox, element: svg("g", { transform, onpointermove }, parts) };
  });
  if (head) markWindow();

  const viewBox = [0, -labelHeight, across * stepX - gap, down * stepY - gap / 2];
  const name = head ? `Tile grid with window ${head.text}` : "Tile grid";
  const attributes = { class: "ab-grid", viewBox: viewBox.join(" "), role: "img", "aria-label": name };
  return svg("svg", attributes, frames.map((frame) => frame.element));
}
