// Calls to the server. URLs are relative, so that the page works behind a proxy's prefix.

const RETRY_MS = 1000;
const UNREACHABLE = "The server does not answer. Check that quantrt serve is running. This page keeps trying.";

// The key lasts as long as the tab, so that it survives a reload and the Back button.
export const access = {
  get key() {
    return sessionStorage.getItem("quantrt-key") ?? "";
  },
  set key(text) {
    sessionStorage.setItem("quantrt-key", text);
  },
};

export const urlOf = (path) => new URL(`.${path}`, location.href).href;

// A failure has the reply's `status`, which is 0 if there was no reply.
export async function call(path, options = {}) {
  const headers = access.key ? { "X-API-Key": access.key } : {};
  const reply = await fetch(urlOf(path), { ...options, headers, cache: "no-store" }).catch(() => {
    throw Object.assign(new Error(UNREACHABLE), { status: 0 });
  });
  if (reply.ok) return reply;
  const content = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(content.error ?? `The server answered ${reply.status}.`), { status: reply.status });
}

export const callJson = async (path, options) => (await call(path, options)).json();

// In a form, the file is always taken for an image, and never for JSON or base64.
export function upload(file) {
  const body = new FormData();
  body.append("file", file, "image");
  return { method: "POST", body };
}

// Browsers cannot read TIFF or PPM, and ignore a WebP's rotation. The server shows what the model saw.
export async function pixelsOf(file) {
  const [first, second] = new Uint8Array(await file.slice(0, 2).arrayBuffer());
  const own = first === 0xff && second === 0xd8 && (await createImageBitmap(file).catch(() => null));
  return own || createImageBitmap(await (await call("/v1/preview", upload(file))).blob());
}

export function curlLine(path, fileName) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = access.key ? ' -H "X-API-Key: $QUANTRT_API_KEY"' : "";
  return `curl${key} --data-binary ${quote(`@${fileName}`)} ${quote(urlOf(path))}`;
}

export function pythonLines(path, fileName) {
  const key = access.key ? ', headers={"X-API-Key": os.environ["QUANTRT_API_KEY"]}' : "";
  return `import ${key && "os, "}requests
with open(${JSON.stringify(fileName)}, "rb") as file:
    print(requests.post(${JSON.stringify(urlOf(path))}, data=file${key}).json())`;
}

// Sends a frame whenever the last was answered, so that each result is drawn on its own frame.
// It reconnects until the function that it returns is called.
export function streamFrames(path, video, onReply, onFault) {
  const frame = document.createElement("canvas");
  let [socket, stopped, waiting] = [null, false, false];

  function sendFrame(to) {
    Object.assign(frame, { width: video.videoWidth, height: video.videoHeight });
    frame.getContext("2d").drawImage(video, 0, 0);
    const send = (blob) => {
      if (to.readyState !== WebSocket.OPEN) return;
      waiting = true;
      to.send(blob);
    };
    frame.toBlob(send, "image/jpeg", 0.85);
  }

  function connect() {
    if (stopped) return;
    const key = btoa(access.key).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
    const own = (socket = new WebSocket(urlOf(path).replace(/^http/, "ws"), ["quantrt", `key.${key}`]));
    let fault = null;
    own.onopen = () => sendFrame(own);
    own.onmessage = ({ data }) => {
      waiting = false;
      if (stopped) return own.close();
      const reply = JSON.parse(data);
      fault = reply.error;
      if (fault) onFault(new Error(fault));
      else onReply(frame, reply);
      setTimeout(() => requestAnimationFrame(() => stopped || sendFrame(own)), fault ? RETRY_MS : 0);
    };
    own.onclose = () => {
      waiting = false;
      if (stopped) return;
      onFault(new Error(fault ?? "The camera's connection to the server was lost. Reconnecting."));
      setTimeout(connect, RETRY_MS);
    };
  }

  connect();
  return () => {
    stopped = true;
    // Leaving before the reply would count as an error in the server's metrics.
    if (!waiting) socket.close();
  };
}
