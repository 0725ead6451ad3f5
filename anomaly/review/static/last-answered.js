// The object that was answered last, which the C and N keys edit. An answer sets it. Navigating,
// or editing another object, clears it. Elapsed time has no effect on it.

// Each is {row, location} or null. `pending` is an answer that is still in the task queue: a key
// that follows it must focus an input immediately, or the text would be read as shortcuts.
export const lastAnswered = { accepted: null, pending: null };

export const getLastAnswered = () => lastAnswered.pending ?? lastAnswered.accepted;

export function clearLastAnswered() {
  Object.assign(lastAnswered, { accepted: null, pending: null });
}
