// Results drawn on a canvas, in the colours of the server's own overlays.

const MASK_ALPHA = 150;

export function colourOf(classId) {
  const hue = 6 * ((0.3 + classId * 0.618034) % 1);
  const channel = (n) => {
    const k = (n + hue) % 6;
    return Math.floor(255 * (1 - 0.75 * Math.max(0, Math.min(k, 4 - k, 1))));
  };
  return [channel(5), channel(3), channel(1)];
}

export function isBackground(found) {
  return !found.box && found.class_id === 0 && /^_*(background|0)_*$/i.test(found.label);
}

export function draw(canvas, image, reply, results) {
  Object.assign(canvas, reply.image);
  const pen = canvas.getContext("2d");
  if (image) pen.drawImage(image, 0, 0, canvas.width, canvas.height);
  const masks = results.filter((found) => found.rle && !isBackground(found));
  if (masks.length) pen.drawImage(maskLayer(masks, reply.image), 0, 0);
  // The best box is drawn last, on top.
  for (const found of results.filter((each) => each.box).reverse()) drawBox(pen, found);
}

function drawBox(pen, { box: [x1, y1, x2, y2], class_id, label, score }) {
  const size = Math.max(12, Math.min(pen.canvas.width, pen.canvas.height) / 30);
  const text = `${label} ${score.toFixed(2)}`;
  pen.font = `${size}px system-ui, sans-serif`;
  pen.lineWidth = size / 6;
  pen.strokeStyle = pen.fillStyle = `rgb(${colourOf(class_id)})`;
  pen.strokeRect(x1, y1, x2 - x1, y2 - y1);
  const width = pen.measureText(text).width + 6;
  const left = Math.max(0, Math.min(x1, pen.canvas.width - width));
  const top = Math.max(0, y1 - size - 4);
  pen.fillRect(left, top, width, size + 4);
  pen.fillStyle = "black";
  pen.fillText(text, left + 3, top + size - 1);
}

function maskLayer(masks, { width, height }) {
  const layer = Object.assign(document.createElement("canvas"), { width, height });
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  for (const { class_id, rle } of masks) {
    const [colour] = new Uint32Array(Uint8Array.of(...colourOf(class_id), MASK_ALPHA).buffer);
    let start = 0;
    runLengths(rle.counts).forEach((length, index) => {
      // COCO counts down the columns, and starts with a run outside the mask.
      for (let at = start; index % 2 && at < start + length; at++) {
        pixels[(at % height) * width + Math.floor(at / height)] = colour;
      }
      start += length;
    });
  }
  layer.getContext("2d").putImageData(image, 0, 0);
  return layer;
}

// COCO's string form: differences two apart, as signed groups of five bits, lowest first.
function runLengths(counts) {
  const lengths = [];
  let value = 0;
  let weight = 1;
  for (const letter of counts) {
    const group = letter.charCodeAt(0) - 48;
    value += (group & 31) * weight;
    weight *= 32;
    if (group & 32) continue;
    if (group & 16) value -= weight;
    lengths.push(value + (lengths.length > 2 ? lengths.at(-2) : 0));
    [value, weight] = [0, 1];
  }
  return lengths;
}
