// The dialog that retries a task from an earlier step, or with another input.

import { taskPath } from "./api.js";
import { draft } from "./dialog.js";
import { h } from "./dom.js";
import { editor } from "./form.js";
import { checked, indented } from "./json.js";
import { field, select } from "./parts.js";
import { openDialog, write } from "./state.js";

export function openRepair({ task, texts, tree }, after) {
  const names = [...new Set(tree.steps.map(({ name }) => name))];
  const steps = [["", "Where it stopped"], ...names.map((name) => [name, name])];
  const takesInput = !task.parent || task.is_undo; // A child's input comes from its parent.
  const original = indented(texts.input);
  openDialog({
    title: "Retry with changes",
    verb: "Retry",
    typed: draft(`retry ${task.id}`),
    body: () => [
      names.length > 0 &&
        field(
          "From step",
          select("from_step", "", steps),
          "That call and all later ones are forgotten, and so are made again.",
        ),
      takesInput
        ? field(
            "Input, as JSON",
            editor("input", original),
            "If you edit it, it replaces the input.",
          )
        : h("p.quiet", "Its input comes from its parent."),
    ],
    async submit({ from_step: step, input = original }) {
      const text = checked(input, "input", "Put text in double quotes.");
      const fields = [
        step && `"from_step":${JSON.stringify(step)}`,
        indented(text) !== original && `"input":${text}`,
      ];
      await write(`${taskPath(task.id)}/retry`, `{${fields.filter(Boolean)}}`);
      return after();
    },
  });
}
