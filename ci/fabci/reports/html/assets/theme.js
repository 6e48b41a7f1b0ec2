// The switch between light and dark. Until it is used, the page follows the system.

function setUpTheme() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const button = byId("theme");
  const other = () => {
    const dark = root.dataset.theme ? root.dataset.theme === "dark" : system.matches;
    return dark ? "light" : "dark";
  };
  const label = () => {
    button.textContent = other() === "dark" ? "Dark" : "Light";
    button.setAttribute("aria-label", `Switch to the ${other()} theme`);
  };
  button.addEventListener("click", () => {
    root.dataset.theme = other();
    label();
  });
  system.addEventListener("change", label);
  label();
}
