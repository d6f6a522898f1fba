"use strict";
for (const node of document.querySelectorAll(".needs-script")) node.hidden = false;

// Copying a table or a command, and saving a chart.
document.addEventListener("click", async ({ target: button }) => {
  if (button.dataset.copy) {
    const source = button.closest(".table").querySelector(`textarea.${button.dataset.copy}`);
    try {
      await navigator.clipboard.writeText(source.value);
      button.closest(".tools").querySelector("output").textContent = "Copied.";
    } catch {
      source.closest("details").open = true;
      source.select();
    }
  } else if ("command" in button.dataset) {
    const source = button.closest(".command").querySelector("pre");
    try {
      await navigator.clipboard.writeText(source.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(source);
    }
  } else if (button.dataset.save) {
    const svg = new XMLSerializer().serializeToString(button.closest("figure").querySelector("svg"));
    const href = URL.createObjectURL(new Blob([svg], { type: "image/svg+xml" }));
    Object.assign(document.createElement("a"), { href, download: button.dataset.save }).click();
  }
});

// A printed page shows what is folded away on the screen.
addEventListener("beforeprint", () => {
  for (const node of document.querySelectorAll("details:not([open]):not(.source)")) {
    node.open = true;
    addEventListener("afterprint", () => (node.open = false), { once: true });
  }
});

// Comparing any two models. This is the arithmetic of stages/result/comparison.py.
const data = JSON.parse(document.getElementById("pairs").textContent);
const Z = 1.959964;
const total = (values) => values.reduce((sum, value) => sum + value, 0);

function difference(a, b, name, units) {
  const excess = a.sums[name].map((value, part) => value - b.sums[name][part]);
  const parts = excess.length;
  const value = total(excess) / total(units);
  const squares = total(excess.map((one, part) => (one - value * units[part]) ** 2));
  let margin = (data.t[parts - 1] * Math.sqrt((parts / (parts - 1)) * squares)) / total(units);
  if (name === "correct") margin = Math.max(margin, Z ** 2 / (total(units) + Z ** 2));
  if (parts < 2 || (margin <= 1e-6 * Math.abs(value) && excess.some(Boolean))) return [value];
  const degrees = a.runs + b.runs - 2;
  if (degrees) margin = Math.hypot(margin, data.t[degrees] * Math.sqrt(a.variances[name] + (b.variances[name] ?? 0) || 0));
  const limit = name === "correct" ? 1 : Infinity;
  return [value, Math.max(value - margin, -limit), Math.min(value + margin, limit)];
}

const signed = (text) => (text.startsWith("-") ? text : `+${text}`);
const MEASURES = [
  ["nll", "perplexity ratio", (value) => Math.exp(value).toPrecision(5)],
  ["kl", "KL difference", (value) => signed(value.toPrecision(3))],
  ["correct", "accuracy difference", (value) => signed(`${(100 * value).toFixed(2)}%`)],
];

function compare() {
  const [first, second] = document.querySelectorAll("#compare select");
  const body = document.querySelector("#compare tbody");
  const addRow = (...texts) => {
    const row = body.insertRow();
    for (const [place, text] of texts.entries()) {
      Object.assign(row.insertCell(), { textContent: text, className: place === 2 ? "value" : "" });
    }
  };
  body.replaceChildren();
  for (const column of data.columns) {
    const [a, b] = [first, second].map((select) => column.rows[select.value]);
    if (!a || !b || a.tokens !== b.tokens) {
      addRow(column.heading, "", "", a && b ? "not scored on the same tokens" : "not both scored on this text");
      continue;
    }
    for (const [name, title, show] of MEASURES) {
      if (!a.sums[name] || !b.sums[name] || (name === "kl" && a.reference !== b.reference)) continue;
      const [value, low, high] = difference(a, b, name, column.units[a.tokens][name] ?? column.units[a.tokens].nll);
      const winner = (value < 0) === (name !== "correct") ? first : second;
      const verdict = low > 0 || high < 0 ? `${winner.selectedOptions[0].text} is better` : "no clear difference";
      if (low === undefined) addRow(column.heading, title, show(value), "too few windows to tell");
      else addRow(column.heading, title, `${show(value)} [${show(low)}, ${show(high)}]`, verdict);
    }
  }
}

if (document.getElementById("compare")) {
  document.getElementById("compare").addEventListener("change", compare);
  // After Back, the browser puts the reader's choices back once this script has run, and sends no event for that.
  addEventListener("pageshow", () => setTimeout(compare));
  compare();
}
