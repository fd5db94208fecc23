// Run in a page that holds the report in a frame: prints what the browser has made of it.
addEventListener("load", () => {
  const page = document.querySelector("iframe").contentDocument;
  const all = (selector) => [...page.querySelectorAll(selector)];
  all("details").forEach((details) => (details.open = true));
  const inside = (dot) => {
    const [own, frame] = [dot, dot.closest("svg")].map((part) => part.getBoundingClientRect());
    return own.width > 0 && own.left >= frame.left && own.right <= frame.right
      && own.top >= frame.top && own.bottom <= frame.bottom;
  };
  const rows = () => all("#runs tbody tr").filter((row) => row.offsetHeight > 0).length;
  const seen = {
    text: page.body.innerText,
    outside: all("script, img, link, iframe, [src], [onerror], [href]:not([href^='#'])").length,
    brokenLinks: all("a").filter((link) => !page.querySelector(link.getAttribute("href"))).length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    charts: all(".chart").length,
    nodes: all(".node svg").length,
    dots: all("circle").length,
    strayDots: all("circle").filter((dot) => !inside(dot)).length,
    rows: rows(),
  };
  page.querySelector("#runs input")?.click();
  seen.rowsAfterFilter = rows();
  document.body.textContent = JSON.stringify(seen).replace(/[<>&\u00a0]/g, (sign) =>
    "\\u" + sign.charCodeAt(0).toString(16).padStart(4, "0"));
});
