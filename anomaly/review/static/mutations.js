// Requests that change labels.csv, and this tab's undo stack.
//
// Each request has a unique id, which the server applies at most once. If the response is lost, the
// request is unconfirmed until the server reports its outcome, and no other mutation is sent.

import { getRecord, postAndMerge } from "./answer-store.js";
import { ConnectionError } from "./api.js";
import { skippedRows } from "./candidate-queue.js";
import { getLocation, restoreLocation } from "./navigation.js";
import { renderStatus, renderUndoButton } from "./render.js";

const undoStack = []; // changes, oldest first, each with its `requestId` and `changedCount`
let unconfirmedRequest = null; // {requestId, onApplied}
let failedChange = null; // the latest change, until it is known to be saved

/** The request was sent, and whether the server applied it is unknown. */
export class UnconfirmedError extends Error {}

/**
 * Fetch the outcome of the unconfirmed request, if there is one. The server cancels a request that
 * it has not received. Return the changed rows, or null if no request was applied.
 */
export async function confirmLastRequest() {
  if (!unconfirmedRequest) return null;
  const { requestId, onApplied } = unconfirmedRequest;
  const { done: changedRows } = await postAndMerge("outcome", { request_id: requestId });
  unconfirmedRequest = null;
  if (changedRows) onApplied(changedRows, requestId);
  else renderStatus("The last change did not reach the server.");
  return changedRows;
}

async function sendMutation(path, body, onApplied) {
  const requestId = crypto.getRandomValues(new Uint32Array(4)).join("-");
  try {
    const { done: changedRows } = await postAndMerge(path, { ...body, request_id: requestId });
    onApplied(changedRows, requestId);
    return changedRows;
  } catch (error) {
    if (!(error instanceof ConnectionError)) throw error;
  }
  unconfirmedRequest = { requestId, onApplied };
  const changedRows = await confirmLastRequest().catch((error) => {
    throw new UnconfirmedError(error.message);
  });
  if (!changedRows) throw new Error("The request did not reach the server. Try again.");
  return changedRows;
}

function formatConflictCount(count) {
  if (!count) return "";
  return ` Left ${count} that ${count === 1 ? "was" : "were"} changed elsewhere.`;
}

const updateUndoButton = () => renderUndoButton(undoStack.length > 0 || failedChange !== null);

/** Return whether the top of the undo stack is this same change, and is still in effect. */
function isAlreadySaved({ rows, field, text }) {
  const latest = undoStack.at(-1);
  const isSame = latest?.field === field && latest.text === text && `${latest.rows}` === `${rows}`;
  return isSame && rows.every((row) => getRecord(row)[field] === text);
}

/**
 * Set `field` to `text` in those `rows` where it still equals `expectedText`, and return them once
 * they are on disk. `formatDescription(rowCount)` names the change. Undo restores `location`.
 */
export async function saveChange(change) {
  const { rows, field, text, expectedText, formatDescription, location = getLocation() } = change;
  await confirmLastRequest();
  if (!failedChange && isAlreadySaved(change)) return rows;
  failedChange = change;
  updateUndoButton();
  const body = { rows, fields: { [field]: text }, seen: { [field]: expectedText } };
  return sendMutation("answers", body, ({ length: changedCount }, requestId) => {
    if (!changedCount) return;
    if (failedChange === change) failedChange = null;
    undoStack.push({ ...change, location, requestId, changedCount });
    const conflicts = formatConflictCount(rows.length - changedCount);
    const message = `Saved ${formatDescription(changedCount)}.${conflicts}`;
    renderStatus(message, field === "answer" ? text : "");
  });
}

/** Undo the latest change. One that failed counts too, so that no earlier one is undone instead. */
export async function undoLastChange() {
  const change = undoStack.at(-1);
  if (failedChange) {
    const description = failedChange.formatDescription(failedChange.rows.length);
    renderStatus(`Undid nothing, as this was not saved: ${description}.`);
    failedChange = null;
    updateUndoButton();
    return;
  }
  await sendMutation("undo", { change: change.requestId }, (changedRows) => {
    undoStack.pop();
    updateUndoButton();
    restoreLocation(change.location);
    for (const row of changedRows) skippedRows.delete(row);
    const description = changedRows.length
      ? change.formatDescription(changedRows.length)
      : "nothing";
    const conflicts = formatConflictCount(change.changedCount - changedRows.length);
    renderStatus(`Undid ${description}.${conflicts}`);
  });
}

export const getUndoDepth = () => undoStack.length;
