// Focus handling of the class and note inputs. While one has the focus, the page displays the
// object that it edits.

import { displayed } from "./display.js";
import { getInput } from "./dom.js";
import * as drafts from "./drafts.js";
import { clearLastAnswered, getLastAnswered } from "./last-answered.js";
import { getLocation, getSelectedRow, restoreLocation } from "./navigation.js";
import { enqueueTask } from "./task-queue.js";

let editTarget = null; // {row, location}, while either input has the focus
let resumePoint = null; // {editedRow, location}: where to return after editing an earlier object
let closingInput = null; // the input that Enter or Escape is about to blur

/** Focus the input of `field` for `target`, a {row, location}. */
export function startEditing(field, { row, location } = displayed) {
  if (row === undefined) return;
  editTarget = { row, location };
  drafts.bindInput(field, row);
  getInput(field).focus();
}

export function clearResumePoint() {
  resumePoint = null;
}

/** Blur the input that received Enter or Escape, if any, and return to the resume point. */
export function finishEditing() {
  if (!closingInput) return;
  closingInput.blur();
  closingInput = null;
  enqueueTask(() => {
    if (resumePoint && resumePoint.editedRow === getSelectedRow())
      restoreLocation(resumePoint.location);
    clearResumePoint();
  });
}

export function handleInputKey({ target, key }) {
  if (key !== "Enter" && key !== "Escape") return;
  if (key === "Escape") drafts.revertDraft(target.dataset.field);
  closingInput = target;
  setTimeout(finishEditing); // deferred until the browser has inserted any chosen suggestion
}

function handleFocus(field) {
  editTarget ??= { row: displayed.row, location: displayed.location };
  const { row, location } = editTarget;
  if (row !== getLastAnswered()?.row) clearLastAnswered();
  drafts.editLocations.set(row, location);
  drafts.bindInput(field, row);
  enqueueTask(() => {
    if (row === getSelectedRow()) return;
    resumePoint = { editedRow: row, location: getLocation() };
    restoreLocation(location);
  });
}

function handleBlur({ relatedTarget }) {
  // When only the window loses the focus, the input remains the active element.
  if (!(relatedTarget ?? document.activeElement).matches("input")) editTarget = null;
  enqueueTask(drafts.saveDrafts);
}

export function addInputListeners() {
  for (const field in drafts.FIELD_LABELS) {
    const input = getInput(field);
    input.addEventListener("focus", () => handleFocus(field));
    input.addEventListener("input", () => drafts.updateDraft(field));
    input.addEventListener("blur", handleBlur);
  }
}
