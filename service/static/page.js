import { draw, isBackground, newPalette } from "./draw.js";
import * as panels from "./panels.js";
import { access, call, callJson, curlLine, pixelsOf, pythonLines, streamFrames, upload } from "./server.js";

const { byId, showError } = panels;
const POLL_MS = 2000;
const STATS_MS = 1000;
const SETTLE_MS = 150;
const state = {
  models: [],
  model: null,
  threshold: null, // Null until the slider is moved: the server then applies the model's own.
  file: null,
  pixels: null, // Of the file, once they are known.
  video: null,
  colourOf: newPalette(),
  turn: 0, // Counts the changes, so that a reply to an earlier request is never shown.
  sending: Promise.resolve(),
  retry: false, // Whether the last request failed for a reason that passes.
  percentiles: {},
  statsAt: 0,
  stopStream() {},
};

const titleOf = ({ name, version }) => (version ? `${name}, version ${version}` : name);
const query = () => (state.threshold === null ? "" : `?score_threshold=${state.threshold}`);

async function listModels() {
  let listing;
  try {
    listing = await callJson("/v1/models");
  } catch (error) {
    if (error.status === 401) showError(error);
    else panels.showOffline(error.message);
    return;
  }
  const models = listing.models.filter((model) => model.route);
  panels.showOffline(models.length ? null : "No model that takes images is loaded.");
  panels.showFaults(listing.faults);
  if (JSON.stringify(models) !== JSON.stringify(state.models)) useModels(models);
  else if (state.retry) update();
}

async function poll() {
  // Each refused call would count as an error in the server's metrics.
  if (byId("unlock").hidden && !document.hidden) await listModels();
  setTimeout(poll, POLL_MS);
}

function useModels(models) {
  const old = state.model;
  const named = models.filter(({ name }) => name === old?.name);
  const kept = named.find(({ version }) => !old.default && version === old.version) ?? named[0];
  state.models = models;
  byId("model").replaceChildren(...models.map((model) => new Option(titleOf(model))));
  byId("model").selectedIndex = Math.max(0, models.indexOf(kept));
  if (!kept || JSON.stringify(kept) !== JSON.stringify(old)) useModel();
}

function useModel() {
  const model = state.models[byId("model").selectedIndex] ?? null;
  const own = model?.defaults.score_threshold;
  Object.assign(state, { model, threshold: null, colourOf: newPalette(), percentiles: {}, statsAt: 0 });
  panels.showModel(model);
  byId("tuning").hidden = own === undefined;
  byId("threshold").value = byId("threshold-value").value = own ?? 0;
  update();
}

// Runs whenever the model, the threshold or the source changes.
function update() {
  const turn = ++state.turn;
  const { model, file, video, pixels } = state;
  state.stopStream();
  state.retry = false;
  showError(null);
  panels.clearResults();
  showImage(video ? null : pixels);
  byId("busy").hidden = !model || !(file || video);
  if (!model) return;
  const path = model.route + query();
  byId("curl").textContent = curlLine(path, file?.name ?? "image.jpg");
  byId("python").textContent = pythonLines(path, file?.name ?? "image.jpg");
  byId("copy").textContent = "Copy";
  if (video) {
    state.stopStream = streamFrames(model.route.replace(/\w+$/, "stream") + query(), video, show, fail);
  } else if (file) {
    // One request at a time, and none is aborted: the server would count that as an error.
    state.sending = state.sending.then(() => turn === state.turn && sendImage(path, file, turn));
  }
}

async function sendImage(path, file, turn) {
  try {
    const reply = await callJson(path, upload(file));
    const pixels = (file === state.file && state.pixels) || (await pixelsOf(file));
    if (turn !== state.turn) return;
    Object.assign(state, { pixels, statsAt: 0 });
    show(pixels, reply);
  } catch (error) {
    if (turn !== state.turn) return;
    state.retry = [0, 429, 503].includes(error.status);
    fail(error);
  }
}

function fail(error) {
  byId("busy").hidden = true;
  panels.clearResults();
  if (state.video) showImage(null);
  if (error.status === 0) panels.showOffline(error.message);
  else showError(error);
}

function showImage(image) {
  byId("hint").hidden = Boolean(image);
  byId("view").hidden = !image;
  if (image) draw(byId("view"), image, { image: { width: image.width, height: image.height } }, []);
}

async function show(image, reply) {
  const { turn, colourOf } = state;
  const results = (Object.values(reply).find(Array.isArray) ?? []).filter((found) => !isBackground(found));
  showError(reply.warning && new Error(reply.warning));
  byId("hint").hidden = byId("busy").hidden = true;
  byId("view").hidden = false;
  panels.showResults(results, reply.image, colourOf);
  draw(byId("view"), image, reply, results, colourOf);
  if (Date.now() - state.statsAt > STATS_MS) {
    state.statsAt = Date.now();
    const stats = await callJson("/v1/stats").catch(() => ({ models: [] }));
    if (turn !== state.turn) return;
    const versions = stats.models.find(({ name }) => name === reply.model)?.versions ?? [];
    state.percentiles = versions.find(({ version }) => version === reply.version)?.latency_ms ?? {};
  }
  panels.showLatency(reply.timing_ms, state.percentiles);
}

function useFile(file) {
  if (!file) return;
  stopCamera();
  Object.assign(state, { file, pixels: null, colourOf: newPalette() });
  update();
}

async function useSample() {
  useFile(new File([await (await call(state.model.sample)).blob()], "sample.jpg"));
}

function stopCamera() {
  state.stopStream();
  state.video?.srcObject.getTracks().forEach((track) => track.stop());
  state.video = null;
  byId("busy").hidden = true;
  byId("camera").textContent = "Use the camera";
}

async function startCamera() {
  if (!navigator.mediaDevices) throw new Error("Browsers give the camera only to localhost and HTTPS. See --tls-cert.");
  const srcObject = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
  stopCamera();
  const video = Object.assign(document.createElement("video"), { srcObject, muted: true, playsInline: true });
  Object.assign(state, { video, file: null, pixels: null, colourOf: newPalette() });
  await video.play();
  byId("camera").textContent = "Stop the camera";
  update();
}

async function copyRequest() {
  const code = byId(byId("language").value.toLowerCase());
  getSelection().selectAllChildren(code);
  // Over plain HTTP from another machine there is no clipboard API.
  if (navigator.clipboard) await navigator.clipboard.writeText(code.textContent);
  else document.execCommand("copy");
  byId("copy").textContent = "Copied";
}

// A link cannot carry the key, so the page fetches its target.
async function openWithKey(link) {
  panels.showText(await (await call(`/${link.getAttribute("href")}`)).text());
}

let settling;
byId("model").onchange = useModel;
byId("threshold").oninput = ({ target }) => (byId("threshold-value").value = target.value);
byId("threshold").onchange = ({ target }) => {
  state.threshold = Number(target.value);
  clearTimeout(settling); // A held arrow key changes it many times a second.
  settling = setTimeout(update, SETTLE_MS);
};
byId("choose").onclick = () => byId("file").click();
byId("sample").onclick = () => useSample().catch(fail);
byId("file").onchange = ({ target }) => {
  useFile(target.files[0]);
  target.value = "";
};
byId("camera").onclick = () => (state.video ? stopCamera() : startCamera().catch(showError));
byId("language").onchange = ({ target }) => {
  for (const id of ["curl", "python"]) byId(id).hidden = id !== target.value.toLowerCase();
  byId("copy").textContent = "Copy";
};
byId("copy").onclick = () => copyRequest().catch(showError);
byId("unlock").onsubmit = async (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) return showError(new Error("An API key has only ASCII characters. Paste it again."));
  access.key = key;
  byId("unlock").hidden = state.retry = true;
  await listModels();
};
for (const link of document.querySelectorAll("a[data-keyed]")) {
  link.onclick = (event) => {
    if (!access.key && byId("unlock").hidden) return;
    event.preventDefault();
    openWithKey(link).catch(showError);
  };
}
document.onpaste = ({ clipboardData }) => useFile(clipboardData.files[0]);
document.ondragleave = () => byId("stage").classList.remove("over");
document.ondragover = (event) => {
  event.preventDefault();
  byId("stage").classList.add("over");
};
document.ondrop = (event) => {
  event.preventDefault();
  byId("stage").classList.remove("over");
  useFile(event.dataTransfer.files[0]);
};
poll();
