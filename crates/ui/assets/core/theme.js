// Light or dark: the system's choice, unless the user has made another.

const THEME = "muster.theme";

function systemTheme() {
  return matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
}

export function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(THEME) ?? "";
}

export function switchTheme() {
  const other = (localStorage.getItem(THEME) ?? systemTheme()) === "dark" ? "light" : "dark";
  if (other === systemTheme()) localStorage.removeItem(THEME);
  else localStorage.setItem(THEME, other);
  applyTheme();
}
