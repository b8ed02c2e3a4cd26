// Draws the conversations. Text only ever enters the page as text nodes.
"use strict";

const PAGE = 50;
const TAGS = {
  worse: ["Got worse", "fail"],
  failing: ["Failing", "fail"],
  missing: ["Missing", "open"],
  better: ["Got better", "pass"],
  passing: ["Passing", "pass"],
};
const byId = (id) => document.getElementById(id);
const { groups, cases } = JSON.parse(byId("data").textContent);
let tag = "";
let matches = [];

function make(name, className, ...children) {
  const element = document.createElement(name);
  if (className) element.className = className;
  element.append(...children.flat().filter(Boolean));
  return element;
}

// A user's text, which sets its own direction and cannot reorder what is around it.
function words(name, className, text) {
  const element = make(name, className, text);
  element.dir = "auto";
  return element;
}

function labelled(label, text, className = "") {
  return text && make("div", `aside ${className}`, make("b", "", label), words("span", "", text));
}

function verdicts(side, turn, group) {
  const own = (side.verdicts ?? []).filter((verdict) => verdict[1] === turn);
  return own.map(([criterion, , tone, word, reason]) => {
    const unverified = reason && tone !== "missing" && group.judges.includes(criterion);
    return make(
      "div",
      `verdict ${tone === "missing" ? "open" : tone || "plain"}`,
      words("span", "badge", word),
      words("span", "criterion", criterion),
      reason && words("span", "reason", reason),
      unverified && make("small", "", "the judge's words, not verified"),
    );
  });
}

function exchange(side, turn, number, group) {
  const failed = side.verdicts?.some(([, at, tone]) => at === number && tone === "fail");
  const absent = turn.answer === undefined;
  const who = turn.simulated ? "simulated user" : "user";
  return make(
    "div",
    failed ? "turn failed" : "turn",
    make("small", "who", `${who}, turn ${number}`),
    words("p", "bubble user", turn.asked ?? "(not recorded)"),
    (turn.steps ?? []).map(([kind, text]) => labelled(kind, text, "step")),
    words("p", `bubble assistant${absent ? " absent" : ""}`, absent ? "no answer" : turn.answer),
    verdicts(side, number, group),
  );
}

// Sides share the rows of one grid, so that a turn stands beside the same turn.
function chat(side, name, group, rows) {
  const turns = [...(side?.turns ?? []), ...(side?.unanswered ?? []).map((asked) => ({ asked }))];
  const ending = side
    ? [
        labelled("ended", side.ended),
        labelled("output", side.output),
        labelled("error", side.error, "step open"),
        ...verdicts(side, 0, group),
      ]
    : [make("p", "note", "Did not run.")];
  const element = make(
    "div",
    "chat",
    make("h4", "", group.sides.length > 1 && words("span", "", name)),
    turns.map((turn, index) => exchange(side, turn, index + 1, group)),
    make("div", "ending", ending),
  );
  element.style.gridRowEnd = `span ${rows + 2}`;
  return element;
}

function body(item) {
  const group = groups[item.group];
  const length = (side) => (side?.turns?.length ?? 0) + (side?.unanswered?.length ?? 0);
  const rows = Math.max(...item.sides.map(length));
  return make(
    "div",
    "body",
    ["input", "expected", "metadata"].map((key) => labelled(key, item[key])),
    make("div", "sides", item.sides.map((side, n) => chat(side, group.sides[n], group, rows))),
  );
}

function entry(item) {
  const opening = item.sides.at(-1)?.turns?.[0]?.asked ?? item.input ?? "";
  const details = make(
    "details",
    "",
    make(
      "summary",
      "",
      words("b", "", item.name),
      item.tags.map((name) => make("span", `badge ${TAGS[name][1]}`, TAGS[name][0])),
      groups.length > 1 && words("small", "", groups[item.group].name),
      words("span", "hint", (item.trouble ?? opening).slice(0, 200)),
    ),
  );
  details.addEventListener("toggle", () => details.append(body(item)), { once: true });
  return details;
}

function strings(value) {
  if (typeof value === "string") return value;
  return value && typeof value === "object" ? Object.values(value).map(strings).join("\n") : "";
}

function showMore() {
  const list = byId("list");
  const added = matches.slice(list.children.length, list.children.length + PAGE).map(entry);
  list.append(...added);
  byId("more").hidden = list.children.length === matches.length;
  return added[0];
}

function search() {
  const terms = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const text = (item) => (item.text ??= strings([item, groups[item.group].name]).toLowerCase());
  matches = cases.filter(
    (item) => (!tag || item.tags.includes(tag)) && terms.every((term) => text(item).includes(term)),
  );
  const [found, all] = [matches, cases].map((list) => list.length.toLocaleString("en"));
  byId("found").textContent = `${found} of ${all}, the worst first.`;
  byId("list").replaceChildren();
  const first = showMore();
  if (first) first.open = true;
}

for (const [name, [label]] of [["", ["All"]], ...Object.entries(TAGS)]) {
  const total = cases.filter((item) => !name || item.tags.includes(name)).length;
  if (!total) continue;
  const button = make("button", "", `${label} `, make("small", "", total.toLocaleString("en")));
  button.setAttribute("aria-pressed", !name);
  button.addEventListener("click", () => {
    for (const other of byId("filters").children) other.setAttribute("aria-pressed", other === button);
    tag = name;
    search();
  });
  byId("filters").append(button);
}

byId("search").addEventListener("input", search);
byId("more").addEventListener("click", () => showMore().firstChild.focus());
byId("theme").hidden = false;
byId("theme").addEventListener("click", () => {
  const { style } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  style.colorScheme = (style.colorScheme || system) === "dark" ? "light" : "dark";
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === byId("search")) return;
  event.preventDefault();
  byId("search").focus();
});
search();
