// Shared by all pages: refreshes data-live elements and sends the API requests of buttons and forms.

const REFRESH_INTERVAL_MS = 2500;
const REFRESH_TIMEOUT_MS = 20_000;
const TOAST_DURATION_MS = 6000;
export const NO_RESPONSE_MESSAGE = "The gateway is not responding.";

const getElement = (id) => document.getElementById(id);
const formatLocalTime = (date) => date.toLocaleString("sv-SE"); // This locale uses the ISO 8601 format.

let lastRefreshTime = new Date();
let latestRefreshId = 0;
let isNavigating = false;
let toastTimer;

function localiseTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    time.textContent = formatLocalTime(new Date(time.dateTime));
  }
}

// Replace only the nodes that differ, to preserve focus, text selection and any click in progress.
function patchNode(currentNode, newNode) {
  if (currentNode.isEqualNode(newNode)) return;
  const children = [...newNode.childNodes];
  if (currentNode.cloneNode().isEqualNode(newNode.cloneNode()) && currentNode.childNodes.length === children.length) {
    children.forEach((child, index) => patchNode(currentNode.childNodes[index], child));
  } else {
    currentNode.replaceWith(newNode);
  }
}

function updateLiveElements(html) {
  const newDocument = new DOMParser().parseFromString(html, "text/html");
  localiseTimes(newDocument);
  for (const newNode of newDocument.querySelectorAll("[data-live]")) {
    const currentNode = getElement(newNode.id);
    if (!newNode.dataset.live) patchNode(currentNode, newNode);
    else if (newNode.dataset.live !== currentNode.dataset.live) currentNode.replaceWith(newNode);
  }
}

export async function refreshPage() {
  const refreshId = ++latestRefreshId;
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(REFRESH_TIMEOUT_MS) });
    const text = await response.text();
    if (refreshId !== latestRefreshId || isNavigating) return;
    // The user is signed out or the study was deleted: reload to remove its data from the screen.
    if ([401, 403, 404].includes(response.status)) return location.reload();
    if (!response.ok) return showStaleBanner(getErrorDetail(text));
    updateLiveElements(text);
    lastRefreshTime = new Date();
    getElement("stale-banner").hidden = true;
  } catch {
    if (refreshId === latestRefreshId) showStaleBanner(NO_RESPONSE_MESSAGE);
  }
}

function showStaleBanner(cause) {
  const banner = getElement("stale-banner");
  banner.textContent = `${cause} This page was last updated at ${formatLocalTime(lastRefreshTime)}.`;
  banner.hidden = false;
}

async function pollForUpdates() {
  if (!document.hidden) await refreshPage();
  setTimeout(pollForUpdates, REFRESH_INTERVAL_MS);
}

// `body` may be a proxy's error page instead of a problem details document.
export function getErrorDetail(body) {
  try {
    return JSON.parse(body).detail ?? NO_RESPONSE_MESSAGE;
  } catch {
    return NO_RESPONSE_MESSAGE;
  }
}

// Send `request` ("METHOD URL"). Return the error message, or null on success.
async function sendRequest(request, body) {
  const [method, url] = request.split(" ");
  try {
    const headers = { "Content-Type": "application/json" };
    const response = await fetch(url, { method, headers, body: JSON.stringify(body) });
    return response.ok ? null : getErrorDetail(await response.text());
  } catch {
    return NO_RESPONSE_MESSAGE;
  }
}

function showToast(text, isError = false) {
  const toast = getElement("toast");
  Object.assign(toast, { textContent: text, className: isError ? "error" : "success", hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), isError ? 2 * TOAST_DURATION_MS : TOAST_DURATION_MS);
}

function requestConfirmation(confirmMessage, buttonLabel) {
  const dialog = getElement("confirm-dialog");
  getElement("confirm-message").textContent = confirmMessage;
  getElement("confirm-button").textContent = buttonLabel;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

async function handleActionClick(button) {
  const { request, confirmMessage, successMessage, redirect } = button.dataset;
  if (confirmMessage && !(await requestConfirmation(confirmMessage, button.textContent))) return;
  button.disabled = true;
  isNavigating = Boolean(redirect); // Otherwise a refresh could get 404 and reload the page.
  const errorMessage = await sendRequest(request);
  if (!errorMessage && redirect) return location.assign(redirect);
  isNavigating = false;
  showToast(errorMessage ?? successMessage, Boolean(errorMessage));
  await refreshPage();
  button.disabled = false;
}

// An empty number field becomes null; any other empty field is omitted.
function getFormValues(form) {
  const values = {};
  for (const field of form.querySelectorAll("[name]")) {
    if (field.type === "number") values[field.name] = field.value ? field.valueAsNumber : null;
    else if (field.value) values[field.name] = field.value;
  }
  return values;
}

async function submitForm(form) {
  const errorMessage = await sendRequest(form.dataset.request, getFormValues(form));
  form.querySelector(".form-error").textContent = errorMessage;
  if (errorMessage) return;
  form.closest("dialog").close();
  showToast(form.dataset.successMessage);
  await refreshPage();
}

document.addEventListener("click", ({ target, detail: clickCount }) => {
  const button = target.closest("button");
  // Ignore the second click of a double click: a refresh may have replaced the button under the pointer.
  if (button?.dataset.request && clickCount < 2) handleActionClick(button);
  if (button?.dataset.dialog) getElement(button.dataset.dialog).showModal();
});
document.addEventListener("submit", (event) => {
  if (!event.target.dataset.request) return;
  event.preventDefault();
  submitForm(event.target);
});
document.addEventListener("reset", ({ target }) => target.closest("dialog").close());

// Reload a page restored from the back/forward cache, since the user may have signed out.
window.addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

localiseTimes(document);
getElement("time-zone")?.replaceChildren(Intl.DateTimeFormat().resolvedOptions().timeZone);
if (document.querySelector("[data-live]")) {
  setTimeout(pollForUpdates, REFRESH_INTERVAL_MS);
  document.addEventListener("visibilitychange", () => document.hidden || refreshPage());
}
