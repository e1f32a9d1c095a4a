// Starts the page: the theme, the copy buttons, and then all that needs the trace.

byId("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  address.set({ theme: (dataset.theme = isDark ? "light" : "dark") });
});
if (["light", "dark"].includes(address.get("theme"))) document.documentElement.dataset.theme = address.get("theme");

for (const copy of document.querySelectorAll("[data-copy]")) {
  copy.addEventListener("click", async () => {
    const source = byId(copy.dataset.copy);
    try {
      await navigator.clipboard.writeText(source.textContent);
      copy.textContent = "Copied";
    } catch {
      // A page served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(source);
      copy.textContent = "Selected";
    }
    setTimeout(() => (copy.textContent = "Copy"), 2000);
  });
}

async function unpacked(text) {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function start() {
  try {
    const data = await unpacked(byId("data").textContent);
    for (const slot of document.querySelectorAll("[data-pass]")) {
      refill(slot, guiltyPass(data.graphs[slot.dataset.graph].passes[slot.dataset.pass]));
    }
    new Explorer(data);
  } catch (error) {
    byId("status").textContent = `The explorer could not start: ${error.message}`;
    throw error;
  } finally {
    byId(address.get("at"))?.scrollIntoView();
    byId("explorer").removeAttribute("aria-busy");
  }
}

if (byId("data")) start();
else byId(address.get("at"))?.scrollIntoView();
// An address that is pasted over this one differs only after the `#`, so the browser would not load it.
addEventListener("hashchange", () => location.reload());
