// What every page of the viewer does: it follows the database, and takes keys. The server makes all of the markup.

const one = (selector, root = document) => root.querySelector(selector);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const PAUSE = 2000; // between two looks at the database, in ms
const RESTS = 10; // times as long as an update took, so that watching a run takes little from it
const STOPPED = "The viewer does not answer. Start `evalkit view` again, and open its new address.";

export function say(text) {
  one("#status").textContent = text;
}

// Asks the server, which then takes as long as it needs. `whole` also asks for a page's slow parts.
export async function ask(address, how = "wait") {
  return await fetch(address, { headers: { "Evalkit-Fetch": how } }).catch(() => Promise.reject(new Error(STOPPED)));
}

export async function parsed(response) {
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

async function draw() {
  if (one("figure .plot")) await (await import("./charts.js")).draw();
}

// Puts a newer copy of a region in its place, with the same parts open, scrolled and focused.
function renew(region, fresh) {
  const open = all("details", region).map((details) => details.open);
  const scrolled = all(".wide", region).map((table) => table.scrollLeft);
  const focused = region.contains(document.activeElement) && document.activeElement.outerHTML;
  all("details", fresh).forEach((details, place) => details.open = open[place] ?? details.open);
  region.replaceWith(fresh);
  all(".wide", fresh).forEach((table, place) => table.scrollLeft = scrolled[place] ?? 0);
  all("a, input, summary", fresh).find((element) => element.outerHTML === focused)?.focus({ preventScroll: true });
}

async function update(how) {
  const page = await parsed(await ask(location.href, how));
  const regions = all("[data-live]");
  const ids = (root) => all("main [id]:is([data-live], figure, .empty, form)", root).map((part) => part.id).join();
  if (ids(document) === ids(page)) {
    regions.forEach((region) => renew(region, page.getElementById(region.id)));
  } else {
    one("main").replaceWith(one("main", page));
    document.title = page.title;
  }
  showTicks();
  await draw();
}

async function follow() {
  await (one("#loading") ? update("wait") : draw()).catch((error) => say(error.message));
  for (let took = 0; one("#state").dataset.follow;) {
    const { follow, version } = one("#state").dataset;
    if (follow === "changes") await sleep(Math.max(PAUSE, RESTS * took));
    const began = performance.now();
    try {
      if (follow === "whole") {
        await update("whole");
      } else if (!document.hidden && document.getSelection().isCollapsed) {
        const response = await ask(new URL("../version", import.meta.url));
        if (!response.ok) throw new Error(await response.text());
        if (await response.text() !== version) await update("whole");
        say("");
      }
    } catch (error) {
      say(error.message);
      await sleep(PAUSE);
    }
    took = follow === "changes" ? performance.now() - began : 0;
  }
}

// Ticks outlast a search or another page of the list.
const ticks = () => JSON.parse(sessionStorage.getItem(import.meta.url) ?? "[]");

function showTicks(ticked = ticks()) {
  sessionStorage.setItem(import.meta.url, JSON.stringify(ticked));
  if (!one("#ticks")) return;
  all(".tick input").forEach((box) => box.checked = ticked.includes(box.value));
  const [go, reset] = all("#ticks button");
  go.textContent = ticked.length > 2 ? `Rank ${ticked.length}` : "Compare";
  go.disabled = ticked.length < 2;
  reset.hidden = !ticked.length;
}

document.addEventListener("change", ({ target }) => {
  if (target.matches(".tick input")) {
    showTicks([...ticks().filter((value) => value !== target.value), ...(target.checked ? [target.value] : [])]);
  } else if (target.matches("select") && !target.dataset.byKeys) {
    target.form.requestSubmit();
  }
});
document.addEventListener("pointerdown", ({ target }) => delete target.dataset?.byKeys);
document.addEventListener("reset", () => showTicks([]));
document.addEventListener("formdata", ({ target, formData }) => {
  if (target.id === "ticks") ticks().forEach((value) => formData.append("tick", value));
});

function moveAmongRows(step) {
  const rows = all("main tr:has(td a), main article:has(a)").filter((row) => row.checkVisibility());
  const next = rows[rows.findIndex((row) => row.contains(document.activeElement)) + step];
  if (next) one("a", next).focus();
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (target.matches("select")) { // an arrow changes it, and must not leave the page
    target.dataset.byKeys = "yes";
    if (key === "Enter") target.form.requestSubmit();
  }
  if (event.ctrlKey || event.metaKey || event.altKey || target.matches("select, input:not([type=checkbox])")) return;
  const control = all("[data-key]").find((element) => element.dataset.key === (key === "=" ? "+" : key));
  if (control) control.click();
  else if (key === "/") one("input[type=search], #limits")?.focus();
  else if (key === "j" || key === "k") moveAmongRows(key === "j" ? 1 : -1);
  else if (key === "x") target.closest("tr")?.querySelector(".tick input")?.click();
  else return;
  event.preventDefault();
});

addEventListener("pageshow", () => showTicks());
follow();
