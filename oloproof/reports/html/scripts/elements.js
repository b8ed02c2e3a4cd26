// Builds elements. A user's text only ever enters the page as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);

function make(name, className, ...children) {
  const element = document.createElement(name);
  if (className) element.className = className;
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

function button(className, onClick, ...children) {
  const element = make("button", className, children);
  element.type = "button";
  element.addEventListener("click", onClick);
  return element;
}

// A user's text, which sets its own direction and cannot reorder what is around it.
// Whatever `pattern` matches is highlighted.
function words(name, className, text, pattern) {
  const pieces = pattern ? text.split(pattern) : [text];
  const marked = pieces.map((piece, index) => (index % 2 ? make("mark", "", piece) : piece));
  const element = make(name, className, marked);
  element.dir = "auto";
  return element;
}

function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

function badge(tag) {
  const [label, tone] = report.tags[tag];
  return make("span", `badge ${tone}`, label);
}
