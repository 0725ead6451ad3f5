// DOM helpers. Text from files or from the user must only ever become text nodes.

export const getElement = (id) => document.getElementById(id);
export const getButton = (action) => document.querySelector(`[data-action=${action}]`);
export const getInput = (field) => document.querySelector(`input[data-field=${field}]`);

export function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}
