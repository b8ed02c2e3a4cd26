
// Finds the trials that a search asks for.

const TERM = /(?:(case|failed|turn|tool|meta):(?:"([^"]*)"?|(\S*))|"([^"]*)"?|(\S+))/giu;

// A phone or a word processor curls quotation marks, and so do many models.
const straight = (text) => text.replace(/[“”„«»]/g, '"').replace(/[‘’]/g, "'");

// What highlights any of the words, or null. The group keeps each match when a text is split on it.
function patternOf(wanted) {
  const escaped = wanted
    .toSorted((one, other) => other.length - one.length)
    .map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/'/g, "['‘’]"));
  return escaped.length ? new RegExp(`(${escaped.join("|")})`, "iu") : null;
}

function parseSearch(text) {
  const search = { words: [], case: [], failed: [], turn: [], tool: [], meta: [] };
  for (const [, field, ...spellings] of straight(text ?? "").matchAll(TERM)) {
    const name = field?.toLowerCase() ?? "words";
    const value = (spellings.find(Boolean) ?? "").toLowerCase();
    // `failed:` alone asks for a failure of any check.
    if (value || name === "failed") search[name].push(value);
  }
  search.pattern = patternOf(search.words);
  search.inCalls = patternOf([...search.words, ...search.tool]);
  return search;
}

const isTrial = (play) => !play.kind;

function saidIn(turn) {
  const answers = stepsOf(turn).filter(([kind]) => kind === "said");
  return [turn.asked ?? "", ...answers.map(([, text]) => text), ...(turn.remarks ?? [])];
}

// What the user and the assistant said, or else the input and the output.
function messagesOf(play) {
  const earlier = (play.history ?? []).filter(({ role }) => role === "user" || role === "assistant");
  return [
    ...earlier.map(({ text }) => text ?? ""),
    ...(play.turns ?? []).flatMap(saidIn),
    play.input ?? "",
    play.output ?? "",
  ];
}

function allTextOf(play) {
  const steps = [...(play.history ?? []), ...(play.turns ?? [])].flatMap(stepsOf);
  const verdicts = [...(play.verdicts ?? []), ...(play.preferences ?? [])];
  return [
    ...messagesOf(play),
    ...(play.about ?? []).map(([, text]) => text),
    ...(play.history ?? []).map(({ text }) => text ?? ""),
    ...steps.flatMap((step) => step.slice(1).filter(Boolean)),
    ...verdicts.flatMap(([criterion, , , word, reason]) => [criterion, word, reason]),
    ...[play.error, play.traceback, play.ended, play.state].filter(Boolean),
  ];
}

const folded = (texts) => straight(texts.join("\n")).toLowerCase();

function textToSearch(item, play, turns, everywhere) {
  if (turns) {
    const partsOf = everywhere ? (turn) => [turn.asked, ...stepsOf(turn).flat()] : saidIn;
    return folded(turns.flatMap(partsOf));
  }
  if (!everywhere) return (play.foldedMessages ??= folded([item.id, ...messagesOf(play)]));
  const plays = [play, ...item.plays.filter((other) => !isTrial(other))];
  return (play.foldedText ??= folded([item.id, ...plays.flatMap(allTextOf)]));
}

// `wanted` is `language=de`, or `language` for any value.
function hasMetadata(play, wanted) {
  return Object.entries(play.metadata ?? {}).some(([key, values]) => {
    const start = `${key.toLowerCase()}=`;
    if (!wanted.startsWith(start)) return wanted === key.toLowerCase();
    const text = wanted.slice(start.length);
    const isIt = (value) => String(value).toLowerCase() === text || (text && value === Number(text));
    return [values].flat().some(isIt);
  });
}

// What went wrong, as pairs of a criterion and a turn. A crash or a missing value names none.
function troublesOf(item, play) {
  const verdicts = [...(play.verdicts ?? []), ...(play.preferences ?? [])];
  // A score has no failure of its own. It counts where it misses a limit, or where it fell.
  const isBad = ([criterion, , outcome]) =>
    outcome === "fail" || outcome === "missing" || (!outcome && item.worse?.includes(criterion));
  const found = verdicts
    .filter(isBad)
    .map(([criterion, turn, outcome]) => [outcome === "missing" ? "" : criterion.toLowerCase(), turn]);
  const crashed = (play.turns ?? []).findIndex(({ fate }) => fate && fate !== "unsent");
  return play.error || crashed >= 0 ? [...found, ["", crashed + 1]] : found;
}

// `turn:` confines the other terms to those turns. Alone, it asks for a failure there.
function isMatch(item, play, search, everywhere) {
  if (search.case.length && !search.case.includes(item.id.toLowerCase())) return false;
  if (!search.meta.every((wanted) => hasMetadata(play, wanted))) return false;

  const numbers = search.turn.map(Number);
  const turns = numbers.length ? numbers.flatMap((n) => play.turns?.[n - 1] ?? []) : null;
  if (turns || search.failed.length) {
    const failed = troublesOf(item, play)
      .filter(([, turn]) => !turns || numbers.includes(turn))
      .map(([criterion]) => criterion);
    if (!search.failed.every((name) => (name ? failed.includes(name) : failed.length))) return false;
    if (!search.words.length && !search.tool.length && !failed.length) return false;
  }
  if (search.tool.length) {
    const steps = (turns ?? play.turns ?? []).flatMap(stepsOf);
    const called = steps.filter(([kind]) => kind === "tool").map(([, name]) => name.toLowerCase());
    if (!search.tool.every((name) => called.includes(name))) return false;
  }
  if (!search.words.length) return true;
  const text = textToSearch(item, play, turns, everywhere);
  return search.words.every((word) => text.includes(word));
}

// Each case that has a matching trial, with those trials.
function findCases(search, everywhere, only) {
  const found = [];
  for (const item of report.cases) {
    const trials = item.plays.filter(
      (play) =>
        isTrial(play) &&
        (!only || play.links?.includes(only)) &&
        isMatch(item, play, search, everywhere),
    );
    if (trials.length) found.push({ item, trials });
  }
  return found;
}

// A tag such as "flaky" belongs to a case. One such as "failing" belongs to some of its trials.
function withTag(found, tag) {
  if (!tag) return found;
  return found.flatMap(({ item, trials }) => {
    if (!item.tags.includes(tag)) return [];
    const isOfTrials = item.plays.some((play) => isTrial(play) && play.tags.includes(tag));
    const tagged = isOfTrials ? trials.filter((play) => play.tags.includes(tag)) : trials;
    return tagged.length ? [{ item, trials: tagged }] : [];
  });
}

// The first match with a few words on either side, or null.
function excerpt(play, pattern, everywhere) {
  for (const text of everywhere ? allTextOf(play) : messagesOf(play)) {
    const at = text.search(pattern);
    if (at < 0) continue;
    const start = at > 30 ? text.lastIndexOf(" ", at - 20) + 1 : 0;
    const from = at - start > 40 ? at - 20 : start;
    return (from ? "…" : "") + shortened(text.slice(from), at - from + 160);
  }
  return null;
}
