const conversations = new Map(run.conversations.flatMap((each) => each.turns.map((id) => [id, each])));
const MARKS = { passed: "✓", failed: "✗", unjudged: "?" };
const FILTERS = ["search", "verdict", "tool", "with-rule", "since", "until"];
let shown = run.conversations[0];

function textOf(conversation) {
  const lines = conversation.sections.flatMap(([, numbers]) => numbers.map((number) => run.lines[number]));
  return lines.flatMap(([label, text]) => (label === "system" ? [] : [text])).join("\n").toLowerCase();
}

function listConversations() {
  const [search, verdict, tool, rule, since, until] = FILTERS.map((id) => byId(id).value);
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  const listed = run.conversations.filter((each) =>
    (!verdict || each.verdict === verdict) && (!tool || each.tools.includes(tool))
    && (!rule || each.rules.includes(rule))
    && (!(since || until) || each.days.some((day) => since <= day && day <= (until || day)))
    && words.every((word) => (each.text ??= textOf(each)).includes(word)));
  fill("rows", listed.map((each) => {
    const parts = [make("span", each.verdict, MARKS[each.verdict]), make("span", "", each.request)];
    return link(address("conversations", each.id), "row", ...parts, make("small", "dim", each.days.at(-1) ?? ""));
  }));
  byId("listed").textContent = `${listed.length} of ${run.conversations.length} listed. ${run.note}`;
  if (shown) mark(byId("rows"), address("conversations", shown.id));
}

function showConversation(id, event) {
  shown = conversations.get(id) ?? shown;
  if (!shown) return fill("chat", ["There is no conversation to show."]);
  fill("chat", sections(shown.sections));
  byId("chat").scrollTop = 0;
  const part = byId("chat").querySelectorAll("dl")[shown.places[event]];
  part?.classList.add("here");
  part?.scrollIntoView({ block: "center" });
  mark(byId("rows"), address("conversations", shown.id));
}

function showRule(id) {
  const rule = rules.get(id) ?? run.rules[0];
  if (!rule) return fill("rule", [run.no_rules]);
  const calls = make("dl", "");
  for (const [number, conversation, event] of rule.calls) {
    const [label, text, tone] = run.lines[number];
    const place = address("conversations", conversation, event);
    calls.append(make("dt", "", label), make("dd", tone, conversations.has(conversation) ? link(place, "", text) : text));
  }
  const title = make("h3", "", "Calls that it would have stopped");
  fill("rule", [...sections(rule.sections), ...(rule.calls.length ? [title, calls] : [])]);
  mark(byId("rule-list"), address("rules", rule.id));
}

for (const [id, values] of Object.entries({
  verdict: Object.keys(MARKS),
  tool: run.conversations.flatMap((each) => each.tools).sort(),
  "with-rule": run.conversations.flatMap((each) => each.rules).sort(),
})) byId(id).append(...[...new Set(values)].map((value) => new Option(value, value)));
for (const id of FILTERS) byId(id).addEventListener("input", listConversations);
fill("rule-list", run.rules.map((each) => {
  const [label, text] = run.lines[each.entry];
  return link(address("rules", each.id), "row", make("span", "dim", label), make("span", "", text));
}));
listConversations();
start({ conversations: showConversation, rules: showRule });
