// The list of cases with its search and filters, and the page's other controls.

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
  byId("widen").hidden = Boolean(view.everywhere) || !search.words.length;
}

function draw() {
  // A link may have been made for another report, with other filters.
  if (!report.filters.includes(view.show)) view.show = null;
  if (!Object.hasOwn(report.links, view.only)) view.only = null;
  if (byId("search").value !== (view.q ?? "")) byId("search").value = view.q ?? "";
  byId("everywhere").checked = Boolean(view.everywhere);
  search = parseSearch(view.q);
  const found = findCases(search, view.everywhere, view.only);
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

function follow() {
  view = viewIn(location.hash);
  isTyping = false;
  draw();
  if (!FIELDS.some((name) => view[name])) return;
  const target = (view.case && list.querySelector(".case[open]")) || byId("conversations");
  target.scrollIntoView();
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
  byId("widen").addEventListener("click", () => change({ everywhere: "1" }));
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

function listenToPage() {
  // A link to a section only scrolls. Following it would take the view out of the address.
  addEventListener("click", (event) => {
    const section = byId(event.target.closest("a")?.hash.slice(1));
    if (!section) return;
    event.preventDefault();
    section.scrollIntoView();
    section.tabIndex = -1;
    section.focus({ preventScroll: true });
  });
  byId("theme").addEventListener("click", () => {
    const { style } = document.documentElement;
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    style.colorScheme = (style.colorScheme || system) === "dark" ? "light" : "dark";
  });
}

document.documentElement.classList.add("scripted");
listenToPage();
listenToList();
follow();
