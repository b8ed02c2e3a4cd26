
// The report's list of cases, with its filters, and the page's other controls.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);

// The data has a number in place of anything that many trials may share.
for (const play of report.cases.flatMap((item) => item.plays)) {
  for (const name of ["about", "history", "turns"]) {
    play[name] = play[name]?.map((number) => report.shared[number]);
  }
  for (const name of ["verdicts", "metadata"]) play[name] = report.shared[play[name]];
}

function badge(tag) {
  const [label, tone] = report.tags[tag];
  return make("span", `badge ${tone}`, label);
}

// The view lives in the address, after the #, so that it survives a reload, Back and a link.
//
//   q           the search                      case    the id of the open case
//   everywhere  set to search beyond messages   arm     its system, where there are several
//   show        a filter's tag                  trial   the trial on view, such as t0
//   only        a rule's or a cause's set       beside  the one next to it, such as b0, or none

const FIELDS = ["q", "everywhere", "show", "only", "case", "arm", "trial", "beside"];
const NO_CASE = { case: null, arm: null, trial: null, beside: null };

function viewIn(hash) {
  const given = new URLSearchParams(hash.slice(1));
  return Object.fromEntries(FIELDS.map((name) => [name, given.get(name)]));
}

function addressOf(view) {
  const given = FIELDS.filter((name) => view[name]).map((name) => [name, view[name]]);
  return `#${new URLSearchParams(given)}`;
}

let view = viewIn(location.hash);

// `replace` leaves no step for Back, as when a search grows by one letter.
function remember(changes, replace = false) {
  view = { ...view, ...changes };
  notePlace();
  try {
    history[replace ? "replaceState" : "pushState"](history.state, "", addressOf(view));
  } catch {
    // A sandboxed frame may not change its address. The page works without.
  }
}

function placeOf(item) {
  return { ...NO_CASE, case: item.id, arm: item.arm ? String(item.arm) : null };
}

function isOpen(item) {
  return item.id === view.case && item.arm === Number(view.arm);
}

// Draws a case: its line in the list and, once it is open, one or two of its trials.

const MARKS = { pass: "✓", fail: "✗", open: "?", plain: "•", quiet: "–" };

function toneOf(play) {
  return report.tags[play.tags[0]][1];
}

// Such as t0 for the first trial, b0 for the baseline's, and r0 for the first replay.
function keyOf(item, play) {
  if (play.kind !== "replay") return `${play.kind ? "b" : "t"}${play.repeat ?? 0}`;
  return `r${item.plays.filter(({ kind }) => kind === "replay").indexOf(play)}`;
}

function nameOf(item, play) {
  const arm = report.arms[item.arm];
  const peers = item.plays.filter(({ kind }) => kind === play.kind);
  if (play.kind === "replay") return `replay ${peers.indexOf(play) + 1}`;
  const system = play.kind ? arm.baseline : arm.baseline && (arm.system ?? "candidate");
  const repeat = (peers.length > 1 || !system) && `repeat ${play.repeat ?? 0}`;
  return [system, repeat].filter(Boolean).join(", ");
}

// The plays on view. The address decides; then the search and the filter; then the report.
function shownPlays(item, matching) {
  const named = (key) => isOpen(item) && item.plays.find((play) => keyOf(item, play) === key);
  const suggested = item.pair.map((index) => item.plays[index]);
  const worst = suggested.at(-1);
  const trial = named(view.trial) || (matching.includes(worst) ? worst : matching[0]);
  if (isOpen(item) && view.beside === "none") return [trial];
  const other = suggested.length > 1 && suggested.find((play) => play !== trial);
  const beside = named(view.beside) || other;
  return beside ? [beside, trial] : [trial];
}

function chooser(item, field, chosen, redraw) {
  const options = item.plays.map((play) => {
    const label = `${MARKS[toneOf(play)]} ${nameOf(item, play)}`;
    return new Option(label, keyOf(item, play), false, play === chosen);
  });
  if (field === "beside") options.unshift(new Option("nothing", "none", false, !chosen));
  const select = make("select", "", options);
  select.name = field;
  select.addEventListener("change", () => redraw({ [field]: select.value }, field));
  return make("label", "", field === "beside" ? "Compare " : "with ", select);
}

function markFirstDifference(plays, chats) {
  const [one, other] = plays.map((play) => play.turns ?? []);
  // Turns that are alike are one object.
  const index = other.findIndex((turn, at) => turn !== one[at]);
  const label = chats[1].querySelectorAll(".who")[index];
  label?.prepend(make("span", "badge plain", "first difference"), " ");
}

function caseBody(item, matching, search) {
  const plays = shownPlays(item, matching);
  const keys = { trial: keyOf(item, plays.at(-1)), beside: "none" };
  if (plays.length > 1) keys.beside = keyOf(item, plays[0]);
  const style = {
    judges: report.arms[item.arm].judges ?? [],
    inMessages: search.pattern,
    inCalls: search.inCalls,
    elsewhere: search.isWide ? search.pattern : null,
  };
  const nTurns = Math.max(...plays.map((play) => play.turns?.length ?? 0));
  const chats = plays.map((play) => {
    const title = item.plays.length > 1 && [words("span", "", nameOf(item, play)), play.tags.map(badge)];
    const chat = drawConversation(play, style);
    chat.prepend(make("h4", "", title));
    chat.style.gridRowEnd = `span ${nTurns + 4}`;
    return chat;
  });
  if (plays.length > 1) markFirstDifference(plays, chats);

  function redraw(changes, field) {
    remember({ ...placeOf(item), ...keys, ...changes }, true);
    const fresh = caseBody(item, matching, search);
    body.replaceWith(fresh);
    fresh.querySelector(`[name=${field}]`).focus();
  }
  const link = make("a", "", "Link to this");
  link.href = addressOf({ ...view, ...placeOf(item), ...(item.plays.length > 1 ? keys : {}) });
  const controls = make(
    "div",
    "controls",
    item.plays.length > 1 && [
      chooser(item, "beside", plays.length > 1 && plays[0], redraw),
      chooser(item, "trial", plays.at(-1), redraw),
    ],
    matchButton(matchesIn(chats, search)),
    chats.some((one) => one.querySelector(".fold")) && button("jump", unfold, "Unfold all"),
    link,
  );
  const body = make("div", "body", controls, make("div", "sides", chats));
  return body;
}

// What the search found in a case: the turn that it asked for, or each highlight.
function matchesIn(chats, search) {
  const marks = chats.toReversed().flatMap((chat) => [...chat.querySelectorAll("mark")]);
  const turns = search.turn.flatMap((n) => chats.at(-1).querySelectorAll(".turn")[n - 1] ?? []);
  for (const turn of turns) turn.classList.add("sought");
  return turns.length ? turns : marks;
}

function matchButton(matches) {
  let next = 0;
  const go = () => goTo(matches[next++ % matches.length], "center");
  const label = matches.length > 1 ? `Go to the ${matches.length} matches ↓` : "Go to the match ↓";
  return matches.length > 0 && button("jump to-match", go, label);
}

function unfold({ target }) {
  const opening = target.textContent === "Unfold all";
  for (const one of target.closest(".body").querySelectorAll(".fold")) one.open = opening;
  target.textContent = opening ? "Fold all" : "Unfold all";
}

// A mark for each trial and replay, so that a flaky case shows at a glance.
function trialMarks(item) {
  const own = item.plays.filter(({ kind }) => kind !== "baseline");
  if (own.length < 2) return null;
  const marks = own.slice(0, 12).map((play) => {
    const mark = make("i", `${toneOf(play)} ${play.kind ?? ""}`, MARKS[toneOf(play)]);
    mark.title = `${nameOf(item, play)}: ${play.trouble ?? "passed"}`;
    return mark;
  });
  return make("span", "marks", marks, own.length > 12 && make("small", "", `of ${own.length}`));
}

function caseSummary(item, matching, search) {
  const play = shownPlays(item, matching).at(-1);
  const found = search.pattern && excerpt(play, search.pattern, search.isWide);
  // A crash is worse on every metric, so its error says more than their names.
  const trouble = [!play.error && item.change, play.trouble].filter(Boolean).join("; ");
  const scores = (play.verdicts ?? [])
    .filter(([, turn, outcome]) => !turn && !outcome)
    .map(([criterion, , , word]) => `${criterion}: ${word}`);
  const opening = play.turns?.[0]?.asked ?? play.input;
  const hint = found || trouble || [...scores, opening].filter(Boolean).join("; ");
  return make(
    "summary",
    "",
    words("b", "", item.id, search.pattern),
    trialMarks(item),
    item.tags.map(badge),
    report.arms.length > 1 && words("small", "", report.arms[item.arm].name),
    words("span", "hint", shortened(hint, 300), found && search.pattern),
  );
}

// The list, its search and its filters.

const PAGE = 50;
const MOST_PRINTED = 2000;
const list = byId("list");
const nConversations = report.cases.reduce((sum, item) => sum + item.plays.filter(isTrial).length, 0);

let search = parseSearch("");
let listed = [];
let isTyping = false;
let rowsBeforePrinting = 0;

function change(changes, replace = false) {
  remember({ ...NO_CASE, ...changes }, replace);
  draw();
}

// One case is open at a time, since the address names one.
function toggle(element, { item, trials }) {
  const top = element.getBoundingClientRect().top;
  const opening = !element.open;
  for (const other of list.querySelectorAll(".case[open]")) {
    other.open = false;
    other.querySelector(".body")?.remove();
  }
  remember(opening ? placeOf(item) : NO_CASE);
  isTyping = false;
  if (opening) element.append(caseBody(item, trials, search));
  element.open = opening;
  scrollBy(0, element.getBoundingClientRect().top - top);
  const match = element.querySelector(".body .sought") ?? element.querySelector(".chat:last-child mark");
  if (match?.getBoundingClientRect().bottom > innerHeight) goTo(match, "center");
}

function row(entry) {
  const element = make("details", "case", caseSummary(entry.item, entry.trials, search));
  element.firstChild.addEventListener("click", (event) => {
    event.preventDefault();
    toggle(element, entry);
  });
  if (isOpen(entry.item) || (listed.length === 1 && !view.case)) {
    element.append(caseBody(entry.item, entry.trials, search));
    element.open = true;
  }
  return element;
}

function showRows(number) {
  const added = listed.slice(list.children.length, number).map(row);
  list.append(...added);
  while (list.children.length > number) list.lastChild.remove();
  const rest = listed.length - list.children.length;
  byId("rest").hidden = !rest;
  byId("left-out").textContent = `${count(rest, "more case")} not shown.`;
  return added[0];
}

function drawFilters(found) {
  const counts = { "": found.length };
  for (const tag of report.filters) counts[tag] = withTag(found, tag).length;
  for (const filter of byId("filters").children) {
    filter.lastChild.textContent = counts[filter.value].toLocaleString("en");
    filter.setAttribute("aria-pressed", filter.value === (view.show ?? ""));
  }
}

const sizeOf = (found) => found.reduce((sum, { trials }) => sum + trials.length, 0);

// Says what the list holds in full, since a printed page has no controls to show it.
function drawStatus() {
  let text = `${listed.length.toLocaleString("en")} of ${count(report.cases.length, "case")}`;
  if (nConversations > report.cases.length) {
    text += ` (${sizeOf(listed).toLocaleString("en")} of ${count(nConversations, "conversation")})`;
  }
  byId("found").textContent = `${text}, the worst first.`;
  const terms = [report.tags[view.show]?.[0], view.q && `matching ${view.q}`].filter(Boolean);
  byId("chosen").textContent = terms.length ? `Only: ${terms.join(", ")}` : "";
  byId("only").hidden = !view.only;
  byId("only-title").textContent = report.links[view.only] ?? "";
  byId("nothing").hidden = listed.length > 0;
  byId("widened").hidden = !search.isWide || Boolean(view.everywhere) || !listed.length;
  const script = byId(`script-${view.only}`);
  byId("only-script").hidden = !script;
  byId("only-script").replaceChildren(...(script?.cloneNode(true).children ?? []));
}

function draw() {
  // A link may have been made for another report, with other filters.
  if (!report.filters.includes(view.show)) view.show = null;
  if (!Object.hasOwn(report.links, view.only)) view.only = null;
  if (byId("search").value !== (view.q ?? "")) byId("search").value = view.q ?? "";
  byId("everywhere").checked = Boolean(view.everywhere);
  search = parseSearch(view.q);
  const inMessages = view.everywhere ? [] : findCases(search, false, view.only);
  // Words that no message has are looked for in prompts, tool calls and verdicts too.
  search.isWide = !inMessages.length;
  const found = search.isWide ? findCases(search, true, view.only) : inMessages;
  listed = withTag(found, view.show);
  const position = listed.findIndex(({ item }) => isOpen(item));
  // A linked case far down the list is moved to the top, so that no thousand rows are drawn.
  if (position >= 10 * PAGE) listed.unshift(...listed.splice(position, 1));
  byId("unknown").hidden = !view.case || position >= 0;
  drawFilters(found);
  drawStatus();
  list.replaceChildren();
  showRows(position >= 10 * PAGE ? PAGE : PAGE * (Math.floor(Math.max(position, 0) / PAGE) + 1));
}

// Each step of the browser's history notes how far the reader had got, for Back and a reload.
function notePlace() {
  try {
    history.replaceState({ top: scrollY, rows: list.children.length }, "");
  } catch {
    // A sandboxed frame may not change its history. The page works without.
  }
}

// Draws what the address says, and goes to the noted place or else to what a link names.
function follow() {
  view = viewIn(location.hash);
  isTyping = false;
  draw();
  if (history.state) {
    showRows(Math.max(history.state.rows, list.children.length));
    scrollTo(0, history.state.top);
  } else if (FIELDS.some((name) => view[name])) {
    goTo((view.case && list.querySelector(".case[open] > summary")) || byId("conversations"));
  }
}

function listenToList() {
  for (const tag of ["", ...report.filters]) {
    const label = tag ? report.tags[tag][0] : "All";
    const choose = () => {
      isTyping = false;
      change({ show: tag });
    };
    const filter = button("", choose, `${label} `, make("small", ""));
    filter.value = tag;
    byId("filters").append(filter);
  }
  byId("search").addEventListener("input", ({ target }) => {
    change({ q: target.value }, isTyping);
    isTyping = true;
  });
  byId("everywhere").addEventListener("change", ({ target }) => {
    change({ everywhere: target.checked ? "1" : null });
  });
  byId("clear-only").addEventListener("click", () => change({ only: null }));
  byId("more").addEventListener("click", () => {
    showRows(list.children.length + PAGE).firstChild.focus();
  });
  addEventListener("popstate", follow);
  addEventListener("beforeprint", () => {
    rowsBeforePrinting = list.children.length;
    showRows(Math.max(MOST_PRINTED, rowsBeforePrinting));
  });
  addEventListener("afterprint", () => showRows(rowsBeforePrinting));
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("search")) return;
    event.preventDefault();
    byId("search").focus();
  });
}

// Sets the theme that is given, or else the one that was last chosen.
function setTheme(chosen) {
  const { style } = document.documentElement;
  if (chosen) style.colorScheme = chosen;
  try {
    if (chosen) localStorage.setItem("oloproof-theme", chosen);
    style.colorScheme = localStorage.getItem("oloproof-theme") ?? "";
  } catch {
    // A sandboxed frame has no storage, so there the choice lasts until a reload.
  }
}

function listenToPage() {
  history.scrollRestoration = "manual";
  addEventListener("scrollend", notePlace);
  addEventListener("beforeunload", notePlace);
  addEventListener("click", (event) => {
    const link = event.target.closest("a");
    if (!link || event.ctrlKey || event.metaKey) return;
    notePlace();
    const section = byId(link.hash.slice(1));
    if (!section) return;
    // A link to a section keeps the view in the address, and still leaves a step for Back.
    event.preventDefault();
    remember({});
    goTo(section);
    notePlace();
  });
  byId("theme").addEventListener("click", () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    setTheme((document.documentElement.style.colorScheme || system) === "dark" ? "light" : "dark");
  });
}

document.documentElement.classList.add("scripted");
setTheme();
listenToPage();
listenToList();
follow();
