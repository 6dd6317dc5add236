// A plan as a graph, left to right: each step stands one column past the last step that it needs.

import { h, svg } from "./dom.js";
import { duration } from "./format.js";
import { toneOf } from "./ui.js";

const [WIDTH, HEIGHT, ACROSS, DOWN] = [184, 58, 228, 72];

function placed(steps) {
  const byId = new Map(steps.map((step) => [step.id, step]));
  const depths = new Map();
  const depthOf = (step) => {
    if (!depths.has(step)) {
      depths.set(step, 0);
      depths.set(step, Math.max(-1, ...step.needs.filter((id) => byId.has(id)).map((id) => depthOf(byId.get(id)))) + 1);
    }
    return depths.get(step);
  };
  const columns = [];
  for (const step of steps) (columns[depthOf(step)] ??= []).push(step);
  const rows = Math.max(...columns.map((column) => column.length));
  const place = (column, x) => column.map((step, y) => [step.id, { step, x: x * ACROSS, y: (y + (rows - column.length) / 2) * DOWN }]);
  return { places: new Map(columns.flatMap(place)), width: (columns.length - 1) * ACROSS + WIDTH, height: (rows - 1) * DOWN + HEIGHT };
}

function edge(from, to) {
  const [x1, y1, x2, y2] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x, to.y + HEIGHT / 2];
  const bend = x2 - (ACROSS - WIDTH) / 2;
  return svg("path", { d: `M${x1} ${y1}H${x2 - ACROSS + WIDTH}C${bend} ${y1} ${bend} ${y2} ${x2} ${y2}` });
}

export function graph(steps, open) {
  const { places, width, height } = placed(steps);
  const edges = [...places.values()].map((to) => to.step.needs.filter((id) => places.has(id)).map((id) => edge(places.get(id), to)));
  const nodes = [...places.values()].map(({ step, x, y }) => {
    const style = { left: `${x}px`, top: `${y}px`, width: `${WIDTH}px`, height: `${HEIGHT}px` };
    const status = step.state === "done" && step.started && step.ended ? duration((step.ended - step.started) * 1000) : step.state;
    return h(
      `button.node.${toneOf(step.state === "pending" ? "" : step.state)}`,
      { type: "button", style, "data-key": `node ${step.id}`, "data-state": step.state, onclick: () => open(step) },
      h("span.row.apart", h("strong", step.id), h("small", status)),
      h("code", step.tool),
    );
  });
  return h("div.graph", { style: { width: `${width}px`, height: `${height}px` } }, svg("svg", { width, height, "aria-hidden": "true" }, edges), nodes);
}
