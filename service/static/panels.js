// The lists beside the image. Labels and names are only ever set as text.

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

export function showOffline(message) {
  Object.assign(byId("offline"), { hidden: !message, textContent: message ?? "" });
}

export function showFaults(faults) {
  const describe = ({ name, reason }) =>
    ["loading", "unloaded"].includes(reason) ? `${name} is ${reason}.` : `${name} failed to load: ${reason}`;
  byId("faults").replaceChildren(...faults.map((fault) => element("li", {}, describe(fault))));
}

export function showModel(model) {
  const facts = model ? [model.task, model.precision, `accuracy: ${model.verdict}`, model.backend_description] : [];
  const labels = model?.labels ?? [];
  byId("facts").textContent = facts.join(" · ");
  Object.assign(byId("classes"), { hidden: !labels.length, open: labels.length <= 25 });
  byId("class-count").textContent = labels.length === 1 ? "It knows one class" : `It knows only these ${labels.length} classes`;
  byId("labels").textContent = labels.join(", ");
  byId("sample").hidden = !model?.sample;
}

export function showText(text) {
  byId("viewed").textContent = text;
  byId("viewer").showModal();
}

export function clearResults() {
  for (const id of ["found", "latency", "summary"]) byId(id).replaceChildren();
}

export function showResults(results, { width, height }, colourOf) {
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
