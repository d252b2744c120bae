// Results drawn on a canvas.

const MASK_ALPHA = 110;
const VISIBLE = 0.5;
// Light enough for black text, and far apart in hue or in lightness.
const COLOURS = "ff4d4d 3d9bff ffd60a 2ed573 e066ff ff9f1c 40e8e8 ffb3d1 b8f04a a78bfa c9925a ffffff".split(" ");
// Lines through COCO's 17 keypoints: the face, the arms, the legs, and the two sides of the trunk.
const COCO_LIMBS = [[3, 1, 0, 2, 4], [9, 7, 5, 6, 8, 10], [15, 13, 11, 12, 14, 16], [5, 11], [6, 12]];

// Classes take colours as they first appear. No fixed table could keep any two of 80 classes apart.
export function newPalette() {
  const places = new Map();
  return (classId) => {
    if (!places.has(classId)) places.set(classId, places.size);
    const place = places.get(classId);
    const shade = 0.55 + 0.45 / (1 + Math.floor(place / COLOURS.length));
    return COLOURS[place % COLOURS.length].match(/../g).map((hex) => Math.round(shade * parseInt(hex, 16)));
  };
}

export function isBackground(found) {
  return Boolean(found.rle) && !found.box && found.class_id === 0 && /^_*(background|0)_*$/i.test(found.label);
}

export function draw(canvas, image, reply, results, colourOf = newPalette()) {
  Object.assign(canvas, reply.image);
  const pen = canvas.getContext("2d");
  if (image) pen.drawImage(image, 0, 0, canvas.width, canvas.height);
  const size = Math.max(12, Math.min(canvas.width, canvas.height) / 30);
  const masks = results.filter((found) => found.rle);
  if (masks.length) pen.drawImage(maskLayer(masks, reply.image, colourOf, Math.round(size / 6)), 0, 0);
  pen.font = `${size}px system-ui, sans-serif`;
  pen.lineWidth = size / 6;
  // The best box is drawn last, on top.
  for (const found of results.filter((each) => each.box).reverse()) {
    pen.strokeStyle = pen.fillStyle = `rgb(${colourOf(found.class_id)})`;
    if (found.keypoints) drawKeypoints(pen, found.keypoints);
    drawBox(pen, found, size);
  }
}

function drawLine(pen, points) {
  pen.beginPath();
  for (const [x, y] of points) pen.lineTo(x, y);
  pen.stroke();
}

function drawBox(pen, { box: [x1, y1, x2, y2], corners, label, score }, size) {
  corners ??= [[x1, y1], [x2, y1], [x2, y2], [x1, y2]];
  drawLine(pen, [...corners, ...corners.slice(0, 2)]);
  const [x, y] = corners.reduce((highest, corner) => (corner[1] < highest[1] ? corner : highest));
  const text = `${label} ${score.toFixed(2)}`;
  const width = pen.measureText(text).width + 6;
  const left = Math.max(0, Math.min(x, pen.canvas.width - width));
  const top = Math.max(0, y - size - 4);
  pen.fillRect(left, top, width, size + 4);
  pen.fillStyle = "black";
  pen.fillText(text, left + 3, top + size - 1);
}

function drawKeypoints(pen, keypoints) {
  const isVisible = ([, , score]) => score > VISIBLE;
  for (const limb of keypoints.length === 17 ? COCO_LIMBS : []) {
    const bones = limb.slice(1).map((end, index) => [keypoints[limb[index]], keypoints[end]]);
    for (const bone of bones.filter((ends) => ends.every(isVisible))) drawLine(pen, bone);
  }
  for (const [x, y] of keypoints.filter(isVisible)) {
    pen.beginPath();
    pen.arc(x, y, 1.5 * pen.lineWidth, 0, 2 * Math.PI);
    pen.fill();
  }
}

// Each mask is translucent, with a solid outline of `border` pixels on its inside.
function maskLayer(masks, { width, height }, colourOf, border) {
  const owners = new Uint16Array(width * height);
  masks.forEach(({ rle }, index) => {
    let start = 0;
    runLengths(rle.counts).forEach((length, run) => {
      // COCO counts down the columns, and starts with a run outside the mask.
      for (let at = start; run % 2 && at < start + length; at++) {
        owners[(at % height) * width + Math.floor(at / height)] ||= index + 1;
      }
      start += length;
    });
  });
  const packed = (alpha) =>
    masks.map(({ class_id }) => new Uint32Array(Uint8Array.of(...colourOf(class_id), alpha).buffer)[0]);
  const [fills, outlines] = [packed(MASK_ALPHA), packed(255)];
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  owners.forEach((owner, at) => {
    if (!owner) return;
    const across = owners[at - border] === owner && owners[at + border] === owner;
    const inside = across && owners[at - border * width] === owner && owners[at + border * width] === owner;
    pixels[at] = (inside ? fills : outlines)[owner - 1];
  });
  const layer = Object.assign(document.createElement("canvas"), { width, height });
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
