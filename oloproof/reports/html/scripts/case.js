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
    elsewhere: view.everywhere ? search.pattern : null,
  };
  const nTurns = Math.max(...plays.map((play) => play.turns?.length ?? 0));
  const chats = plays.map((play) => {
    const title = item.plays.length > 1 && [words("span", "", nameOf(item, play)), play.tags.map(badge)];
    return chat(play, make("h4", "", title), style, nTurns);
  });
  if (plays.length > 1) markFirstDifference(plays, chats);

  function redraw(changes, field) {
    remember({ ...placeOf(item), ...keys, ...changes }, true);
    const fresh = caseBody(item, matching, search);
    body.replaceWith(fresh);
    fresh.querySelector(`[name=${field}]`).focus();
  }
  const link = make("a", "", "Link to this");
  link.href = addressOf({ ...placeOf(item), ...(item.plays.length > 1 ? keys : {}) });
  const controls = make(
    "div",
    "controls",
    item.plays.length > 1 && [
      chooser(item, "beside", plays.length > 1 && plays[0], redraw),
      chooser(item, "trial", plays.at(-1), redraw),
    ],
    chats.some((one) => one.querySelector(".fold")) && button("jump", unfold, "Unfold all"),
    link,
  );
  const scripts = (item.shrunk ?? []).map((id) => byId(id).firstElementChild.cloneNode(true));
  const body = make("div", "body", controls, scripts, make("div", "sides", chats));
  return body;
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
  const found = search.pattern && excerpt(play, search.pattern, view.everywhere);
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
    words("span", "hint", hint.slice(0, 300), found && search.pattern),
  );
}
