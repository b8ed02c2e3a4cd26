// Builds elements. A user's text only ever enters the page as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);

// The data has a number in place of anything that many trials may share.
for (const item of report.cases) {
  for (const play of item.plays) {
    play.turns = play.turns?.map((number) => report.shared[number]);
    play.verdicts = report.shared[play.verdicts];
  }
}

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
