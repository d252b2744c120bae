import { access, callJson } from "./server.js";

const viewer = SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#viewer",
  validatorUrl: null,
  onComplete: () => access.key && viewer.preauthorizeApiKey("key", access.key),
});

async function describeModels() {
  const { models, faults } = await callJson("/v1/models");
  const routeOf = ({ name, route }) => route ?? `/v2/models/${encodeURIComponent(name)}/infer`;
  return [
    ...models.map((model) => `${model.name}: POST ${routeOf(model)}`),
    ...faults.map(({ name, reason }) => `${name}: ${reason}`),
  ];
}

const lines = await describeModels().catch((error) => [
  error.status === 401 ? "Enter the API key on that page to see the models here." : error.message,
]);
const items = lines.map((textContent) => Object.assign(document.createElement("li"), { textContent }));
document.getElementById("models").append(...items);
