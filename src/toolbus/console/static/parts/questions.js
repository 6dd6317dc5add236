// What a run waits for, and the buttons that answer it. Each answer names the very question that was shown.

import { decisionButton, dialog, form } from "./actions.js";
import { component, h } from "./dom.js";
import { fromJson, pretty } from "./json.js";
import { act, live, ONCE } from "./live.js";
import { ArgumentsForm } from "./schema.js";
import { badge, card, field, link, loaded, mono, padded, whole } from "./ui.js";

const VERDICTS = { answer: "Answer…", approve: "Approve", edit: "Edit…", reject: "Reject", done: "It happened", retry: "Do it again" };
const EDIT_VERB = "Go on with this";

function editPlan(asked, save) {
  const text = h("textarea.code", { name: "steps", rows: 10, spellcheck: "false", value: pretty(asked.arguments) });
  return () => form({ verb: EDIT_VERB, work: ({ steps }) => save(fromJson(steps)) }, field("Steps, as JSON", text));
}

function editArguments(asked, save) {
  let given;
  function editor(tool) {
    given ??= new ArgumentsForm(tool.inputSchema, asked.arguments);
    return form({ verb: EDIT_VERB, work: () => save(given.read()), buttons: given.toggleButton() }, given.view());
  }
  return () => loaded(live("describe", { id: asked.tool }, ONCE), editor);
}

function openAnswer(asked, decide) {
  async function work({ answer }) {
    await decide("answer", answer);
    close();
  }
  const text = h("textarea", { name: "answer", rows: 3, required: true });
  const close = dialog(asked.why, () => form({ verb: "Send", work }, field("Your answer", text)));
}

function openEditor(asked, decide) {
  async function save(value) {
    await decide("edit", value);
    close();
  }
  const makeView = asked.question === "plan" ? editPlan : editArguments;
  const close = dialog(`Edit ${asked.step}`, makeView(asked, save));
}

const Question = component(() => {
  let reason = "";
  const oninput = (event) => (reason = event.target.value);

  return ({ page, run, asked, outermost }) => {
    async function decide(verdict, value) {
      await act("decide", { id: run.id, step: asked.step, shown: asked.shown, verdict, reason, value });
      if (outermost.id !== run.id && outermost.state === "waiting") await act("resume", { id: outermost.id });
    }
    function choice(verdict) {
      const open = { edit: openEditor, answer: openAnswer }[verdict];
      const work = open ? () => open(asked, decide) : () => decide(verdict);
      return decisionButton(VERDICTS[verdict], asked.shown, work, verdict === "approve" ? "primary" : "");
    }
    const reasonInput = h("input.grow", { placeholder: "Reason (optional)", "aria-label": "Reason", maxlength: 2000, oninput });
    const needsApprover = asked.question === "approval" && !asked.inner_run;
    const elsewhere = needsApprover && page.may("approver") && link("Decide it in Approvals", "approvals");
    const why = asked.inner_run ? ["It waits for ", link(`the run ${asked.inner_run}`, "run", { id: asked.inner_run }), "."] : asked.why;
    const title = [`Waiting: ${asked.step}`, asked.tool && [" · ", mono(asked.tool)]];
    const body = padded(h("p", why), asked.question !== "answer" && whole(asked.arguments), h("div.row", reasonInput, asked.choices.map(choice), elsewhere));
    return h("div.question", card(title, body, outermost.id !== run.id && `in ${run.agent}`, badge("waiting")));
  };
});

/** A card for each question of a run, after those of the agents that it has called. */
export function questions(page, run, outermost = run) {
  return run.waiting.map((asked) => {
    const innerQuestions = (inner) => questions(page, inner, outermost);
    const inner = asked.inner_run && loaded(live("run", { id: asked.inner_run, peek: true }, 1000), innerQuestions);
    return h("div.stack", { key: asked.shown }, inner, Question({ page, run, asked, outermost }));
  });
}
