// This tab's replica of labels.csv. Each response carries every change since the previous one, from
// any client. Only queued tasks send requests, one at a time, so responses arrive in order.

import { fetchJson } from "./api.js";

export const ANSWER_CHOICES = ["interesting", "ordinary", "artefact"];
const EMPTY_RECORD = { answer: "", kind: "", note: "" }; // `kind` is the file's `class` column

export const recordsByRow = new Map();
export const externallyChangedRows = new Set(); // answers changed by others since the last render
let version = 0;

export const getRecord = (row) => recordsByRow.get(row) ?? EMPTY_RECORD;
export const filterUnanswered = (rows) => rows.filter((row) => !getRecord(row).answer);

/** POST `body` to `path` and apply the response, whose `done` lists the rows that it changed. */
export async function postAndMerge(path, body) {
  const response = await fetchJson(path, { ...body, since: version });
  for (const record of response.answers) {
    const hasChanged = record.answer !== getRecord(record.row).answer;
    if (hasChanged && !response.done?.includes(record.row)) externallyChangedRows.add(record.row);
    recordsByRow.set(record.row, record);
  }
  version = response.version;
  return response;
}

export const fetchUpdates = () => postAndMerge("news");
