// Unsaved text of the class and note inputs. A draft belongs to one object from its first character
// until the server has saved it, and persists in sessionStorage across reloads.

import { getRecord } from "./answer-store.js";
import { objectsByRow } from "./api.js";
import { getInput } from "./dom.js";
import { confirmLastRequest, saveChange, UnconfirmedError } from "./mutations.js";
import { renderFailedDrafts } from "./render.js";

export const FIELD_LABELS = { kind: "class", note: "note" };

// A draft is {row, id, field, text, seen, sentText, conflictingText, errorMessage, isUnconfirmed}.
// `seen` is the saved text that it replaces, and `sentText` the text of its latest request.
let drafts = [];
let storageKey;
const boundRows = {}; // field -> the row whose text its input holds
export const editLocations = new Map(); // row -> the location at which it was last edited

const findDraft = (row, field) =>
  drafts.find((draft) => draft.row === row && draft.field === field);
const isBeingEdited = ({ row, field }) =>
  document.hasFocus() && document.activeElement === getInput(field) && boundRows[field] === row;

export const hasDrafts = () => drafts.length > 0;

export function restoreDrafts(runKey) {
  storageKey = `drafts of ${runKey}`;
  drafts = JSON.parse(sessionStorage.getItem(storageKey)) ?? [];
}

function persistDrafts() {
  sessionStorage.setItem(storageKey, JSON.stringify(drafts));
  const failedDrafts = drafts.filter((draft) => draft.errorMessage);
  renderFailedDrafts(failedDrafts.map((draft) => ({ ...draft, label: FIELD_LABELS[draft.field] })));
}

function removeDrafts(predicate) {
  drafts = drafts.filter((draft) => !predicate(draft));
  persistDrafts();
}

/** Make the input of `field` show and edit the text of `row`. */
export function bindInput(field, row) {
  boundRows[field] = row;
  const input = getInput(field);
  const text = findDraft(row, field)?.text ?? getRecord(row)[field];
  if (input.value !== text) input.value = text;
  input.disabled = row === undefined;
}

/** Bind both inputs to `row`, except that a focused input keeps its own row. */
export function bindInputs(row) {
  for (const field in FIELD_LABELS)
    bindInput(field, document.activeElement === getInput(field) ? boundRows[field] : row);
}

export function updateDraft(field) {
  const row = boundRows[field];
  if (!findDraft(row, field))
    drafts.push({ row, id: objectsByRow.get(row).id, field, seen: getRecord(row)[field] });
  findDraft(row, field).text = getInput(field).value;
  persistDrafts();
}

export function revertDraft(field) {
  const draft = findDraft(boundRows[field], field);
  removeDrafts((other) => other === draft);
  bindInput(field, boundRows[field]);
}

export const discardFailedDrafts = () => removeDrafts((draft) => draft.errorMessage);

/** Rebase each draft whose `sentText` the server has saved, and remove it if it has no newer text. */
export function reconcileDrafts() {
  const savedDrafts = drafts.filter(
    ({ row, field, sentText }) => getRecord(row)[field] === sentText,
  );
  for (const draft of savedDrafts) Object.assign(draft, { seen: draft.sentText, errorMessage: "" });
  removeDrafts((draft) => savedDrafts.includes(draft) && draft.text.trim() === draft.sentText);
}

/** Save the drafts that are not being edited. With `overwrite`, replace a reported conflict. */
export async function saveDrafts({ overwrite = false } = {}) {
  for (const draft of drafts.filter((draft) => !isBeingEdited(draft))) {
    if (draft.conflictingText !== undefined) {
      if (overwrite)
        Object.assign(draft, { seen: draft.conflictingText, conflictingText: undefined });
      else if (draft.text.trim() === draft.sentText) continue; // awaits the user's decision
    }
    await saveDraft(draft).catch((error) => {
      draft.errorMessage = error.message;
      draft.isUnconfirmed ||= error instanceof UnconfirmedError;
    });
    persistDrafts();
  }
}

async function saveDraft(draft) {
  await confirmLastRequest();
  draft.isUnconfirmed = false;
  reconcileDrafts();
  if (!drafts.includes(draft)) return;
  const { row, id, field, seen: expectedText } = draft;
  const text = draft.text.trim();
  if (text === expectedText) return removeDrafts((other) => other === draft);
  draft.sentText = text;
  persistDrafts();
  const formatDescription = () => `the ${FIELD_LABELS[field]} of ${id}`;
  const location = editLocations.get(row);
  await saveChange({ rows: [row], field, text, expectedText, formatDescription, location });
  const savedText = getRecord(row)[field];
  if (savedText !== text) {
    draft.conflictingText = savedText;
    throw new Error(`Saving it would replace “${savedText}”, which was written elsewhere.`);
  }
  reconcileDrafts();
}
