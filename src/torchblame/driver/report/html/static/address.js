// Keeps the reader's place in the address, so that it outlasts a reload and can be passed on.

const address = {
  // A bare `#proof` names a section.
  values: new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : location.hash && `at=${location.hash.slice(1)}`),

  get(name) {
    return this.values.get(name) ?? undefined;
  },

  set(changes) {
    for (const [name, value] of Object.entries(changes)) {
      if (value === undefined || value === "") this.values.delete(name);
      else this.values.set(name, value);
    }
    history.replaceState(null, "", `#${this.values}`);
  },
};

function goToSection(id) {
  byId(id)?.scrollIntoView();
  address.set({ at: id });
}

for (const link of document.querySelectorAll("a[href^='#']")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    goToSection(link.hash.slice(1));
  });
}
