"use strict";
// Elements and figures. Strings only ever become text nodes, so no name from a model is markup.

const EXACT_DB = 200;

function printable(text) {
  return text.replace(/[\p{Cc}\p{Cf}]/gu, (c) => `\\u${c.codePointAt(0).toString(16).padStart(4, "0")}`);
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null) element.setAttribute(name, value);
  }
  const present = children.flat(3).filter((child) => child || child === 0);
  element.append(...present.map((child) => (child instanceof Node ? child : printable(String(child)))));
  return element;
}

// The selector is a tag with classes, such as "div.card.stat".
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  return fill(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, children);
}

function shape(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const paint = (colour) => `--fill:var(--${colour})`;

function bar(fraction, colour) {
  const width = `width:${Math.max(0, Math.min(1, fraction)) * 100}%`;
  return el("span.bar", { style: colour && paint(colour) }, el("i", { style: width }));
}

function legend(entries) {
  return el("div.legend", entries.map(([colour, text]) => el("span", el("i", { style: paint(colour) }), text)));
}

function facts(entries) {
  return el("dl", entries.filter(([, value]) => value).map(([name, value]) => [el("dt", name), el("dd", value)]));
}

// Figures side by side. They wrap one by one, so none is ever cut off.
function figureList(texts) {
  return el("div.figures", texts.filter(Boolean).map((text) => [el("span", text), " "]));
}

const card = (id, title, ...content) => el("section.card", { id }, el("h2", title), content);
const layerLink = (layer, open) => el("button.link.name", { onclick: () => open(layer) }, layer.label);
const countText = (count) => count.toLocaleString("en");

function bytesText(size) {
  for (const [unit, scale] of [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]]) {
    if (size >= 0.9995 * scale) return `${+(size / scale).toPrecision(3)} ${unit}`;
  }
  return `${Math.round(size)} B`;
}

function dbText(db) {
  if (db == null) return "–";
  return db >= EXACT_DB ? "exact" : `${(Math.round(db * 10) / 10 + 0).toFixed(1)} dB`;
}

function percentText(share, digits = 0) {
  const least = 10 ** -digits;
  return share > 0 && share * 100 < least / 2 ? `<${least}%` : `${(share * 100).toFixed(digits)}%`;
}

function valueText(value, digits = 3) {
  const size = Math.abs(value);
  return size >= 1e5 || (size > 0 && size < 1e-3) ? value.toExponential(digits - 2) : String(+value.toPrecision(digits));
}
