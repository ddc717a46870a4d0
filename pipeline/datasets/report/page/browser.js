// The browser of groups. What users and models wrote enters the page as text nodes only.

const { groups, totals } = JSON.parse(document.getElementById("data").textContent);
const PAGE = 15;
const OUTCOME_TONES = {
  kept: "main", too_easy: "good", too_hard: "warn", error: "bad", removed: "warning",
  "held out, right": "good", "held out, wrong": "warn", "held out, error": "bad",
};
const TRAITS = {
  "With a right answer": (answer) => answer.correct === true,
  "With a wrong answer": (answer) => answer.correct === false,
  "With a cut-off reply": (answer) => answer.cut_off,
  "With a broken format": (answer) => answer.format_error && answer.format_error !== "cut_off",
  "With a failed tool call": (answer) => answer.tool_errors,
  "With an episode that ended at a limit": (answer) => answer.limit,
  "With an error": (answer) => answer.error,
  "With a removed row": (answer) => answer.removed,
};

const byId = (id) => document.getElementById(id);
const spaced = (name) => name.replaceAll("_", " ");
const whole = (number) => number.toLocaleString("en");
const brief = (number) => String(Number(number.toFixed(3)));
const searched = () => byId("search").value.trim();
const holds = (text) => searched() !== "" && text.toLowerCase().includes(searched().toLowerCase());

function element(name, className, ...children) {
  const made = document.createElement(name);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

const tag = (text, tone = "") => element("span", `tag ${tone}`, text);
const detail = (...texts) => element("span", "detail", texts.filter(Boolean).join(" · "));

function passage(text) {
  if (!holds(text)) return element("pre", "", text);
  const pattern = new RegExp(`(${searched().replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i");
  const block = element("pre", "");
  text.split(pattern).forEach((piece, place) => block.append(place % 2 ? element("mark", "", piece) : piece));
  return block;
}

function folded(className, title, open, ...children) {
  return Object.assign(element("details", className, element("summary", "", title), ...children), { open });
}

function toneOf(answer) {
  if (answer.error) return "bad";
  if (answer.correct !== null) return answer.correct ? "good" : "warn";
  return answer.score > 0 ? "main" : "";
}

const nameOf = (answer) => `${answer.opponent ? "Opponent" : "Answer"} ${answer.index + 1}`;

function conversation(passages) {
  return element("div", "conversation", ...passages.map(([kind, turn, label, text], place) => {
    const title = turn === passages[place - 1]?.[1] ? label : `Turn ${turn} · ${label}`;
    return folded(`passage ${kind}`, title, kind !== "thinking" || holds(text), passage(text));
  }));
}

function answerCard(answer) {
  let verdict = answer.error ? "error" : `score ${brief(answer.score ?? 0)}`;
  if (answer.correct !== null) verdict = answer.correct ? "right" : "wrong";
  const broken = answer.format_error && answer.format_error !== "cut_off";
  return element(
    "div", "answer",
    element(
      "div", "labels",
      element("strong", "", nameOf(answer)),
      (answer.error || answer.score !== null) && tag(verdict, toneOf(answer)),
      answer.cut_off && tag("cut off", "bad"),
      answer.limit && !answer.cut_off && tag(`limit: ${spaced(answer.limit)}`, "warn"),
      broken && tag(`format: ${spaced(answer.format_error)}`, "warn"),
      answer.primed && tag("primed"),
      answer.removed && tag(`removed: ${spaced(answer.removed)}`, "warning"),
    ),
    answer.thinking && folded("thinking", "Thinking", holds(answer.thinking), passage(answer.thinking)),
    answer.text && passage(answer.text),
    answer.passages && conversation(answer.passages),
    answer.error && passage(answer.error),
    detail(
      answer.given !== null && `read as ${answer.given}`,
      answer.reward !== null && `reward ${brief(answer.reward)}`,
      answer.turns && `${whole(answer.turns)} turn${answer.turns === 1 ? "" : "s"}`,
      answer.tokens !== null && `${whole(answer.tokens)} tokens`,
      answer.parts !== "{}" && answer.parts,
      answer.id,
    ),
  );
}

function reasonCard(group, judgement) {
  const names = judgement.about.map((id) => {
    const answer = group.answers.find((one) => one.id === id);
    return answer ? nameOf(answer) : "an answer not shown";
  });
  const pair = judgement.pairwise && names.length === 2;
  const isLetter = judgement.pairwise && judgement.verdict?.startsWith('"');
  const verdict = isLetter ? `chose ${judgement.verdict.replaceAll('"', "")}` : judgement.verdict;
  return element(
    "div", "reason",
    element(
      "div", "labels",
      element("strong", "", pair ? `A: ${names[0]}, B: ${names[1]}` : names.join(", ")),
      judgement.verdict && tag(verdict, "main"),
      judgement.error && tag(judgement.error, "bad"),
    ),
    passage(judgement.text),
  );
}

function groupBody(group) {
  const own = group.answers.filter((answer) => !answer.opponent).length;
  const reasons = group.judgements;
  const counted = reasons.length < group.judgement_count ? `${reasons.length} of ` : "";
  return element(
    "div", "body",
    group.earlier_messages > 0 && detail(`${whole(group.earlier_messages)} earlier messages are left out`),
    ...group.prompt.map(({ role, text }, place) =>
      folded("message", role, place === group.prompt.length - 1 || holds(text), passage(text))),
    group.tools && folded("message", "tools offered", holds(group.tools), passage(group.tools)),
    group.gold !== null && element("div", "labels", detail("Right answer"), passage(group.gold)),
    element("div", group.answers.some((one) => one.passages) ? "answers episodes" : "answers", ...group.answers.map(answerCard)),
    reasons.length > 0 && folded(
      "reasons", `The judge's reasons (${counted}${whole(group.judgement_count)})`,
      reasons.length <= 4 || reasons.some((reason) => holds(reason.text)),
      element("div", "answers", ...reasons.map((reason) => reasonCard(group, reason))),
    ),
    detail(
      own < group.size && `${own} of ${whole(group.size)} answers`,
      group.env, group.policy !== null && `policy ${group.policy}`,
      `task ${group.task}`, `group ${group.id}`,
    ),
  );
}

const sentencesOf = (group) => (group.prompt.at(-1)?.text ?? "").match(/[^]+?(?:[.?!]\s+|\n+|$)/g) ?? [];
const promptsWith = new Map();
for (const sentence of groups.flatMap((group) => [...new Set(sentencesOf(group))])) {
  promptsWith.set(sentence, (promptsWith.get(sentence) ?? 0) + 1);
}

// Instructions that most prompts begin with would make every line of the list look the same.
function previewOf(group) {
  const sentences = sentencesOf(group);
  const own = sentences.findIndex((sentence) => promptsWith.get(sentence) <= Math.max(1, groups.length / 3));
  return (own > 0 ? "… " : "") + sentences.slice(Math.max(0, own)).join("").slice(0, 300);
}

function groupCard(group, open) {
  const card = element(
    "details", "group card",
    element(
      "summary", "",
      tag(spaced(group.outcome), OUTCOME_TONES[group.outcome]),
      element("span", "ask", previewOf(group)),
      detail(group.outcome.startsWith("held out") ? `policy ${group.policy}` : `round ${group.round}`, group.level !== null && `level ${group.level}`),
      element("span", "dots", ...group.answers.map((answer) => element("i", toneOf(answer)))),
    ),
  );
  const fill = () => card.children.length === 1 && card.append(groupBody(group));
  card.firstChild.addEventListener("click", fill);
  card.open = open;
  if (open) fill();
  return card;
}

function textsOf(group) {
  return [
    group.id, group.task, group.gold, group.tools,
    ...group.prompt.map((message) => message.text),
    ...group.answers.flatMap((answer) => [answer.id, answer.thinking, answer.text, answer.error]),
    ...group.answers.flatMap((answer) => answer.passages ?? []).flatMap(([, , label, text]) => [label, text]),
    ...group.judgements.map((judgement) => judgement.text),
  ].filter(Boolean);
}

function matches(group) {
  const trait = TRAITS[byId("trait").value];
  return ["outcome", "round", "level"].every((key) => ["", String(group[key])].includes(byId(key).value))
    && (!trait || group.answers.some(trait))
    && (!searched() || textsOf(group).some(holds));
}

let found = [];

function showMore() {
  const list = byId("group-list");
  const start = list.children.length;
  list.append(...found.slice(start, start + PAGE).map((group, place) => groupCard(group, start + place === 0)));
  byId("more").hidden = list.children.length >= found.length;
}

function filter() {
  found = groups.filter(matches);
  byId("matches").textContent = `${whole(found.length)} of these ${whole(groups.length)} match.`;
  byId("group-list").replaceChildren();
  showMore();
}

function offer(id, values, label) {
  byId(id).append(...values.map((value) => new Option(label(value), value)));
  byId(id).hidden = values.length < (id === "trait" ? 1 : 2);
}

if (groups.length) {
  const having = (outcome) => groups.filter((group) => group.outcome === outcome).length;
  const numbers = (key) => [...new Set(groups.map((group) => group[key]))].filter((n) => n !== null).sort((a, b) => a - b);
  const occurs = (trait) => groups.some((group) => group.answers.some(TRAITS[trait]));
  offer("outcome", Object.keys(totals).filter(having), (name) => `${spaced(name)} (${whole(having(name))} of ${whole(totals[name])})`);
  offer("round", numbers("round"), (number) => `Round ${number}`);
  offer("level", numbers("level"), (number) => `Level ${number}`);
  offer("trait", Object.keys(TRAITS).filter(occurs), (name) => name);
  byId("search").addEventListener("input", filter);
  document.querySelectorAll(".filters select").forEach((select) => select.addEventListener("change", filter));
  byId("more").addEventListener("click", showMore);
  for (const link of document.querySelectorAll("a[data-outcome]")) {
    link.addEventListener("click", () => {
      document.querySelectorAll(".filters > *").forEach((control) => (control.value = ""));
      byId("outcome").value = link.dataset.outcome;
      filter();
    });
  }
  filter();
}
