// A buffer of the top rows of the latest ranking, so that navigation need not wait for the next.

import { filterUnanswered } from "./answer-store.js";
import { fetchObjects } from "./api.js";

const BUFFER_SIZE = 60;

export const skippedRows = new Set();
let bufferedRows = [];
let pendingRanking = null;
let isStale = false;

/** Resolve once the buffer reflects every saved answer. Concurrent calls share one request. */
export function refreshRanking() {
  isStale = true;
  pendingRanking ??= (async () => {
    try {
      while (isStale) {
        isStale = false;
        const body = { count: BUFFER_SIZE, passed: [...skippedRows] };
        bufferedRows = (await fetchObjects("queue", body)).rows;
      }
    } finally {
      pendingRanking = null;
    }
  })();
  return pendingRanking;
}

/** Return up to `count` buffered rows that are not answered, skipped or in `excludedRows`. */
export function peekCandidates(count, excludedRows = []) {
  const isEligible = (row) => !skippedRows.has(row) && !excludedRows.includes(row);
  return filterUnanswered(bufferedRows).filter(isEligible).slice(0, count);
}

/** Return the next `count` rows, and refill the buffer first if it has too few. */
export async function fetchCandidates(count) {
  if (peekCandidates(count).length < count) await refreshRanking();
  return peekCandidates(count);
}
