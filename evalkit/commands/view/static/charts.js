// Draws the figures that the server made, and keeps a run's zoom in the address.

import { ask, parsed, say } from "./view.js";

await new Promise((onload, onerror) => {
  const src = new URL("plotly.js", import.meta.url);
  document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror }));
});

const { Plotly } = globalThis;
const CONFIG = { displayModeBar: false, responsive: true, showTips: false, showAxisRangeEntryBoxes: false };
const SHORTEST = 0.01; // seconds in a view
let shown; // the view that is drawn, and the run's span
let drawing = Promise.resolve();

function theme() {
  const colour = (name) => getComputedStyle(document.body).getPropertyValue(name);
  const axis = { gridcolor: colour("--grid"), zerolinecolor: colour("--line"), spikecolor: colour("--soft") };
  const layout = {
    shapedefaults: { line: { color: colour("--ink") } },
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    font: { color: colour("--ink"), family: "system-ui, sans-serif", size: 12 },
    hoverlabel: { bgcolor: colour("--card"), bordercolor: colour("--line"), font: { color: colour("--ink") } },
    legend: { bgcolor: "#0000", itemclick: false, itemdoubleclick: false },
    xaxis: { ...axis, spikethickness: 1 },
    yaxis: axis,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must scroll the page
  };
  return { layout, data: { bar: [{ marker: { line: { color: colour("--paper") } } }] } };
}

// A trace's `meta` is where a click leads, and a point's `customdata` its request or its window.
function open({ points: [{ data, customdata }] }) {
  if (!data.meta) return;
  const address = new URL(data.meta, location.href);
  if (Array.isArray(customdata)) setView(address, customdata);
  else address.pathname += `/${customdata}`;
  location.assign(address);
}

async function plot(figure, { data, layout, legend, caption }, onZoom) {
  if ((figure.hidden = !data.length)) return;
  const element = figure.querySelector(".plot");
  const isNew = !element.on;
  const config = { ...CONFIG, doubleClick: onZoom ? false : "reset" };
  await Plotly.react(element, data, { ...layout, template: theme() }, config);
  figure.querySelector("figcaption").textContent = caption ?? "";
  figure.querySelector(".legend").replaceChildren(...legend.map(([label, colour]) => {
    const [item, swatch] = ["li", "i"].map((tag) => document.createElement(tag));
    swatch.style.background = colour;
    item.append(swatch, label);
    return item;
  }));
  if (!isNew) return;
  element.on("plotly_click", open);
  element.on("plotly_relayout", (change) => {
    if (onZoom && ("xaxis.range[0]" in change || "xaxis.range[1]" in change)) onZoom(element.layout.xaxis.range);
  });
}

function setView(address, view) {
  ["from", "to"].forEach((name, place) => {
    if (view) address.searchParams.set(name, Number(view[place].toFixed(6)));
    else address.searchParams.delete(name);
  });
  return address;
}

function zoom([from, to]) {
  const seconds = Math.min(Math.max(to - from, SHORTEST), shown.span);
  const begin = Math.min(Math.max(0, (from + to - seconds) / 2 || 0), shown.span - seconds);
  shown.view = [begin, begin + seconds];
  history.pushState(null, "", setView(new URL(location.href), seconds < shown.span ? shown.view : null));
  draw();
}

// A large run's bars come first, and their causes with a second call.
async function drawRun(controls, how = "wait") {
  const { search } = location;
  const source = Object.assign(new URL(controls.dataset.source, location.href), { search });
  const response = await ask(source, how);
  if (!response.ok) throw new Error((await parsed(response)).querySelector("#error")?.textContent);
  const { view, span, figures, isPartial } = await response.json();
  if (search !== location.search) return; // a later zoom follows
  shown = { view, span };
  const list = controls.querySelector("#in-view");
  list.href = setView(new URL(list.href), view[1] - view[0] < span ? view : null);
  for (const id of how === "whole" ? ["timeline"] : Object.keys(figures)) {
    await plot(document.getElementById(id), figures[id], zoom);
  }
  document.body.dataset.busy = "causes";
  if (isPartial) await drawRun(controls, "whole");
}

// Drawings take turns, and one that a later zoom has overtaken is passed over.
export function draw() {
  const { search } = location;
  document.body.dataset.busy = "charts";
  return drawing = drawing.then(async () => {
    if (search !== location.search) return;
    for (const figure of document.querySelectorAll("[data-figure]")) {
      await plot(figure, JSON.parse(figure.dataset.figure));
    }
    const controls = document.getElementById("zoom");
    if (controls) await drawRun(controls);
    say("");
  }).catch((error) => say(error.message)).finally(() => {
    if (search === location.search) delete document.body.dataset.busy;
  });
}

document.addEventListener("click", ({ target }) => {
  if (!shown || !target.matches("#zoom button")) return;
  const [from, to] = shown.view;
  const middle = (from + to) / 2 + (to - from) * (target.dataset.pan ?? 0);
  const half = (to - from) / 2 * (target.dataset.zoom ?? 1);
  zoom([middle - half, middle + half]);
});
addEventListener("popstate", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
