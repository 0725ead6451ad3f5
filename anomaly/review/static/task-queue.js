// A serial queue for every task that changes the answers or the view. A render follows each task.

import { blockAnswers, displayed, updateDisplay } from "./display.js";
import { getElement } from "./dom.js";
import { view } from "./navigation.js";
import { showError } from "./render.js";

const STALL_TIMEOUT_MS = 1500;

let lastTask = Promise.resolve();
let pendingCount = 0;

export const isStalled = () => !getElement("stall-notice").hidden;

function setStalled(value) {
  getElement("stall-notice").hidden = !value;
}

/** Run `task` after all earlier tasks, and show its error if it throws. */
export function enqueueTask(task) {
  pendingCount += 1;
  updateBusyState();
  lastTask = lastTask.then(async () => {
    const stallTimer = setTimeout(setStalled, STALL_TIMEOUT_MS, true);
    try {
      await task();
    } catch (error) {
      showError(error);
      blockAnswers(); // queued answers assumed that this task would succeed
    }
    if (view) await updateDisplay().catch(showError);
    clearTimeout(stallTimer);
    setStalled(false);
    pendingCount -= 1;
    updateBusyState();
  });
}

function updateBusyState() {
  const remainingMs = displayed.answerableAt - performance.now();
  document.body.ariaBusy = String(pendingCount > 0 || remainingMs > 0);
  if (!pendingCount && remainingMs > 0) setTimeout(updateBusyState, remainingMs + 1);
}
