import { draw } from "./draw.js";
import { byId, showError, showLatency, showResults } from "./panels.js";
import { access, call, curlLine, streamFrames } from "./server.js";

const RETRY_MS = 2000;
const STATS_MS = 1000;
const state = { models: [], file: null, video: null, lastMs: {}, percentiles: {}, statsAt: 0, stop() {} };

const chosen = () => state.models[byId("model").selectedIndex];
const takesThreshold = () => chosen().route.endsWith("/detect");
const query = () => (takesThreshold() ? `?score_threshold=${byId("threshold").value}` : "");

async function listModels() {
  try {
    const { models, faults } = await call("/v1/models");
    state.models = models.filter((model) => model.route);
    if (!state.models.length) {
      const why = faults.map(({ name, reason }) => ` ${name}: ${reason}`).join("");
      throw new Error(`No model that takes images is loaded.${why}`);
    }
    const title = ({ name, version }) => (version ? `${name}, version ${version}` : name);
    byId("model").replaceChildren(...state.models.map((model) => new Option(title(model))));
    byId("unlock").hidden = true;
    showError(null);
    update();
  } catch (error) {
    showError(error);
    if (error.status !== 401) setTimeout(listModels, RETRY_MS);
  }
}

// Runs whenever the model, the threshold or the source changes.
function update() {
  state.stop();
  const model = chosen();
  if (!model) return;
  const facts = [model.task, model.precision, `accuracy: ${model.verdict}`, model.backend_description];
  byId("facts").textContent = facts.join(" · ");
  byId("tuning").hidden = !takesThreshold();
  byId("threshold-value").value = Number(byId("threshold").value).toFixed(2);
  byId("curl").textContent = curlLine(model.route + query(), state.file?.name ?? "image.jpg");
  byId("copy").textContent = "Copy";
  if (state.video) {
    state.stop = streamFrames(model.route.replace(/\w+$/, "stream") + query(), state.video, show, showError);
  } else if (state.file) {
    sendImage(model.route + query(), state.file);
  }
}

async function sendImage(path, file) {
  const request = new AbortController();
  state.stop = () => request.abort();
  try {
    const reply = await call(path, { method: "POST", body: file, signal: request.signal });
    // Browsers cannot show every format that the server reads: a TIFF's results get a blank ground.
    const image = await createImageBitmap(file).catch(() => null);
    state.statsAt = 0;
    if (!request.signal.aborted) show(image, reply);
  } catch (error) {
    if (!request.signal.aborted) showError(error);
  }
}

async function show(image, reply) {
  const results = Object.values(reply).find(Array.isArray);
  showError(null);
  byId("hint").hidden = true;
  byId("view").hidden = false;
  draw(byId("view"), image, reply, results);
  showResults(results, reply.image);
  state.lastMs = reply.timing_ms;
  if (Date.now() - state.statsAt > STATS_MS) {
    state.statsAt = Date.now();
    const stats = await call("/v1/stats").catch(() => ({ models: [] }));
    state.percentiles = stats.models.find(({ name }) => name === reply.model)?.latency_ms ?? {};
  }
  showLatency(state.lastMs, state.percentiles);
}

function useFile(file) {
  if (!file) return;
  stopCamera();
  state.file = file;
  update();
}

function stopCamera() {
  state.stop();
  state.video?.srcObject.getTracks().forEach((track) => track.stop());
  state.video = null;
  byId("camera").textContent = "Use the camera";
}

async function startCamera() {
  if (!navigator.mediaDevices) throw new Error("Browsers give the camera only to localhost and HTTPS. See --tls-cert.");
  const srcObject = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
  stopCamera();
  state.video = Object.assign(document.createElement("video"), { srcObject, muted: true, playsInline: true });
  await state.video.play();
  byId("camera").textContent = "Stop the camera";
  update();
}

async function copyCurl() {
  getSelection().selectAllChildren(byId("curl"));
  // Over plain HTTP from another machine there is no clipboard API.
  if (navigator.clipboard) await navigator.clipboard.writeText(byId("curl").textContent);
  else document.execCommand("copy");
  byId("copy").textContent = "Copied";
}

byId("model").onchange = byId("threshold").oninput = update;
byId("choose").onclick = () => byId("file").click();
byId("file").onchange = ({ target }) => {
  useFile(target.files[0]);
  target.value = "";
};
byId("camera").onclick = () => (state.video ? stopCamera() : startCamera().catch(showError));
byId("copy").onclick = () => copyCurl().catch(showError);
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  access.key = byId("key").value.trim();
  listModels();
};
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
listModels();
