// Expand every <details> for printing, except the secondary causes and the row lists, which would fill many pages.
addEventListener("beforeprint", () => {
  const collapsed = document.querySelectorAll("details:not([open], :has(.explorer), #causes *)");
  for (const details of collapsed) details.open = true;
  addEventListener("afterprint", () => collapsed.forEach((details) => (details.open = false)), { once: true });
});
