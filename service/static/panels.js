// The lists beside the image. Labels and names are only ever set as text.

import { colourOf } from "./draw.js";

export const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function showError(error) {
  Object.assign(byId("error"), { hidden: !error, textContent: error?.message ?? "" });
  if (error?.status === 401) byId("unlock").hidden = false;
}

export function showResults(results, { width, height }) {
  const items = results.map((found) => {
    const swatch = element("i");
    swatch.style.background = `rgb(${colourOf(found.class_id)})`;
    const figure = found.score?.toFixed(2) ?? `${((100 * found.area) / (width * height)).toFixed(1)}%`;
    return element("li", {}, swatch, element("bdi", {}, found.label), element("span", { className: "quiet" }, figure));
  });
  byId("found").replaceChildren(...items);
  byId("summary").textContent = `${width} × ${height}, ${results.length} found`;
}

export function showLatency(lastMs, percentiles) {
  const rows = Object.entries(lastMs).map(([stage, ms]) => {
    const figures = [ms, percentiles[stage]?.p50, percentiles[stage]?.p99].map((each) => each?.toFixed(1) ?? "");
    const cells = [stage, element("progress", { max: lastMs.total, value: ms }), ...figures];
    return element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  });
  byId("latency").replaceChildren(...rows);
}
