// Shows the same slice in every pane. The gateway renders the images; this element selects and caches them.

import { NO_RESPONSE_MESSAGE, getErrorDetail } from "./pages.js";

const WHEEL_PIXELS_PER_SLICE = 40;
const PREFETCH_OFFSETS = [1, -1, 2, -2];
const STEP_BY_KEY = {
  ArrowUp: 1, ArrowRight: 1, PageUp: 5, End: Infinity,
  ArrowDown: -1, ArrowLeft: -1, PageDown: -5, Home: -Infinity,
};

class SliceViewer extends HTMLElement {
  #stackInfo;
  #requestedSlice;
  #isLoading = false;
  #hasPendingRequest = false;
  #wheelDeltaPx = 0;
  #imageCache = new Map(); // Keyed by URL. In memory only, so no image is written to disk.

  async connectedCallback() {
    const response = await fetch(this.dataset.source).catch(() => null);
    if (!response?.ok) return this.#clearPanes(response ? getErrorDetail(await response.text()) : NO_RESPONSE_MESSAGE);
    this.#stackInfo = await response.json();
    this.#slider.max = this.#sliceCount;
    this.#addEventListeners();
    if (document.activeElement === document.body) this.focus({ preventScroll: true });
    this.#goToSlice(this.querySelector("[data-slice]")?.dataset.slice ?? this.#stackInfo.mid_gland);
  }

  get #slider() {
    return this.querySelector("[type=range]");
  }

  get #sliceCount() {
    return this.#stackInfo.ranks_by_slice.length;
  }

  #addEventListeners() {
    this.querySelector(".panes").addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
    this.addEventListener("keydown", (event) => this.#handleKeyDown(event));
    this.addEventListener("input", () => this.#goToSlice(this.#slider.value));
    for (const candidateButton of this.querySelectorAll("[data-slice]")) {
      candidateButton.addEventListener("click", () => this.#goToSlice(candidateButton.dataset.slice));
    }
  }

  // Move one slice per mouse wheel step, or per WHEEL_PIXELS_PER_SLICE of accumulated touchpad deltas.
  #handleWheel(event) {
    if (event.ctrlKey) return;
    event.preventDefault();
    this.focus({ preventScroll: true });
    const isInPixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL;
    this.#wheelDeltaPx += event.deltaY * (isInPixels ? 1 : WHEEL_PIXELS_PER_SLICE);
    if (Math.abs(this.#wheelDeltaPx) < WHEEL_PIXELS_PER_SLICE) return;
    this.#goToSlice(this.#requestedSlice - Math.sign(this.#wheelDeltaPx));
    this.#wheelDeltaPx = 0;
  }

  #handleKeyDown(event) {
    if (event.ctrlKey || event.altKey || event.metaKey) return;
    const key = CSS.escape(event.key.toLowerCase());
    const control = this.querySelector(`[data-key="${key}"], [data-rank="${key}"]`);
    if (event.key in STEP_BY_KEY) this.#goToSlice(this.#requestedSlice + STEP_BY_KEY[event.key]);
    else if (control) control.click();
    else return;
    event.preventDefault();
  }

  // Requests made while a slice is loading are coalesced: only the latest is shown.
  async #goToSlice(sliceNumber) {
    this.#slider.value = this.#requestedSlice = Math.min(Math.max(sliceNumber, 1), this.#sliceCount);
    this.#hasPendingRequest = true;
    if (this.#isLoading) return;
    this.#isLoading = true;
    try {
      while (this.#hasPendingRequest) {
        this.#hasPendingRequest = false;
        await this.#showSlice(this.#requestedSlice);
      }
      const prefetchSlices = PREFETCH_OFFSETS.map((offset) => this.#requestedSlice + offset);
      for (const prefetchSlice of prefetchSlices.filter((number) => number >= 1 && number <= this.#sliceCount)) {
        this.#loadSliceImages(prefetchSlice).catch(() => {});
      }
    } catch {
      this.#clearPanes("This slice could not be loaded.");
    } finally {
      this.#isLoading = false;
    }
  }

  // Update all panes and labels synchronously, so that they never show different slices.
  async #showSlice(sliceNumber) {
    const images = await this.#loadSliceImages(sliceNumber);
    this.#clearPanes("This study has no such image.");
    this.#stackInfo.roles.forEach((role, index) => {
      const pane = this.querySelector(`[data-role=${role}]`);
      images[index].alt = `${pane.firstElementChild.textContent}, slice ${sliceNumber}`;
      pane.append(images[index]);
    });
    this.querySelector("output").value = `Slice ${sliceNumber} of ${this.#sliceCount}`;
    const visibleRanks = this.#stackInfo.ranks_by_slice[sliceNumber - 1];
    for (const candidateButton of this.querySelectorAll("[data-rank]")) {
      candidateButton.ariaCurrent = visibleRanks.includes(Number(candidateButton.dataset.rank));
    }
  }

  #clearPanes(message) {
    for (const image of this.querySelectorAll("figure img")) image.remove();
    for (const placeholder of this.querySelectorAll(".placeholder")) placeholder.textContent = message;
    this.querySelector("output").value = "";
  }

  #getImageUrls(sliceNumber) {
    const overlays = [...this.querySelectorAll(":checked")].map((checkbox) => checkbox.name);
    return this.#stackInfo.roles.map((role) => {
      // Overlay the heat map only on the T2, so that it does not obscure the diffusion images.
      const roleOverlays = overlays.filter((name) => name !== "heat" || role === "t2");
      return `${this.dataset.source}/${sliceNumber}/${role}?${roleOverlays.map((name) => `${name}=1`).join("&")}`;
    });
  }

  #loadSliceImages(sliceNumber) {
    return Promise.all(this.#getImageUrls(sliceNumber).map((url) => this.#loadImage(url)));
  }

  #loadImage(url) {
    if (!this.#imageCache.has(url)) {
      const image = Object.assign(new Image(), { src: url, decoding: "sync", draggable: false });
      const imagePromise = image.decode().then(() => image);
      imagePromise.catch(() => this.#imageCache.delete(url));
      this.#imageCache.set(url, imagePromise);
    }
    return this.#imageCache.get(url);
  }
}

customElements.define("slice-viewer", SliceViewer);
