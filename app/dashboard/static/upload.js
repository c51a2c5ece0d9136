// Uploads the dropped or selected files in one API request and shows the stored studies and skipped files.

import { NO_RESPONSE_MESSAGE, getErrorDetail, refreshPage } from "./pages.js";

const MAX_NAMES_PER_REASON = 5;

const [dropZone, filePicker, progressPanel, progressLabel, progressBar, stopButton, resultPanel, psaInput] = [
  "drop-zone", "file-picker", "progress-panel", "progress-label", "progress", "stop-button", "upload-result", "psa",
].map((id) => document.getElementById(id));

const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createBanner(severity, ...children) {
  return createElement("p", { className: `banner ${severity}` }, ...children);
}

// Return a [file, relative path] pair for each file under `entry`.
async function listFiles(entry) {
  if (entry.isFile) return [[await new Promise(entry.file.bind(entry)), entry.fullPath.slice(1)]];
  const reader = entry.createReader();
  const fileLists = [];
  // readEntries returns at most 100 entries per call.
  for (let batch; (batch = await new Promise(reader.readEntries.bind(reader))).length; ) {
    fileLists.push(...(await Promise.all(batch.map(listFiles))));
  }
  return fileLists.flat();
}

function showProgress(text, fraction) {
  progressLabel.textContent = text;
  if (fraction === undefined) progressBar.removeAttribute("value");
  else progressBar.value = fraction;
  stopButton.hidden = fraction === undefined;
}

function postFiles(files) {
  if (!files.length) throw new Error("The selection contains no files.");
  if (!psaInput.reportValidity()) throw new Error("The PSA is not valid, so nothing was sent.");
  // Check the size first: a browser cannot read a 413 response that arrives while it is still sending.
  if (files.reduce((sum, [file]) => sum + file.size, 0) > Number(dropZone.dataset.maxBytes)) {
    throw new Error(`The files exceed the limit of ${dropZone.dataset.maxSizeLabel} per upload.`);
  }
  const form = new FormData();
  form.append("psa_ng_ml", psaInput.value);
  for (const [file, path] of files) form.append("files", file, path);
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest(); // fetch does not report an upload's progress.
    const sendingLabel = `Sending ${formatCount(files.length, "file")}`;
    request.upload.onprogress = ({ loaded, total }) =>
      showProgress(`${sendingLabel}: ${Math.floor((100 * loaded) / total)}%`, loaded / total);
    request.upload.onload = () => showProgress("Reading and storing…");
    request.onload = () =>
      request.status === 202
        ? resolve(JSON.parse(request.response))
        : reject(new Error(getErrorDetail(request.response)));
    request.onerror = () => reject(new Error(`The upload was interrupted. ${NO_RESPONSE_MESSAGE}`));
    request.onabort = () => reject(new Error("The upload was stopped."));
    stopButton.onclick = () => request.abort();
    showProgress(sendingLabel, 0);
    request.open("POST", "/api/v1/studies");
    request.send(form);
  });
}

function createStudyBanner({ study_instance_uid: uid, instance_count: count }) {
  const studyLabel =
    "canRead" in dropZone.dataset ? createElement("a", { href: `/studies/${uid}` }, `study ${uid}`) : `study ${uid}`;
  return createBanner("success", "Stored ", studyLabel, `, which has ${formatCount(count, "image")}.`);
}

function createSkippedFileBanners(skippedFiles) {
  const namesByReason = new Map();
  for (const { name, reason } of skippedFiles) {
    if (!namesByReason.has(reason)) namesByReason.set(reason, []);
    namesByReason.get(reason).push(name);
  }
  return [...namesByReason].map(([reason, names]) => {
    const ellipsis = names.length > MAX_NAMES_PER_REASON ? ", …" : "";
    const nameList = names.slice(0, MAX_NAMES_PER_REASON).join(", ") + ellipsis;
    return createBanner("warning", `Skipped ${formatCount(names.length, "file")} (${nameList}). ${reason}`);
  });
}

async function uploadFiles(pendingFiles) {
  [filePicker.hidden, progressPanel.hidden, resultPanel.hidden] = [true, false, true];
  showProgress("Listing the files…");
  try {
    const { studies, skipped, warnings } = await postFiles(await pendingFiles);
    psaInput.value = ""; // Prevent the PSA from being sent with the next upload.
    resultPanel.replaceChildren(
      ...(studies.length ? studies.map(createStudyBanner) : [createBanner("error", "No study was found.")]),
      ...warnings.map((warning) => createBanner("warning", warning)),
      ...createSkippedFileBanners(skipped),
    );
  } catch (error) {
    resultPanel.replaceChildren(createBanner("error", error.message));
  }
  [filePicker.hidden, progressPanel.hidden, resultPanel.hidden] = [false, true, false];
  refreshPage();
}

// Accept drops anywhere on the page; otherwise the browser opens a file dropped outside the drop zone.
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  event.dataTransfer.dropEffect = progressPanel.hidden ? "copy" : "none";
  dropZone.classList.toggle("drag-over", progressPanel.hidden);
});
document.addEventListener("dragleave", () => dropZone.classList.remove("drag-over"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  dropZone.classList.remove("drag-over");
  if (!progressPanel.hidden) return;
  const pendingFileLists = [...event.dataTransfer.items].filter((item) => item.kind === "file").map((item) => {
    const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
    return entry?.isDirectory ? listFiles(entry) : [[file, file.name]];
  });
  uploadFiles(Promise.all(pendingFileLists).then((fileLists) => fileLists.flat()));
});
dropZone.addEventListener("change", ({ target }) => {
  uploadFiles([...target.files].map((file) => [file, file.webkitRelativePath || file.name]));
  target.value = "";
});
window.addEventListener("beforeunload", (event) => progressPanel.hidden || event.preventDefault());
