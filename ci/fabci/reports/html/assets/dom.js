// Builds elements. Strings always become text nodes, so no data is ever parsed as markup.

const byId = (id) => document.getElementById(id);

/** `attributes` may hold listeners, as in `onclick`. Children that are falsy are left out. */
function populate(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child) node.append(child);
  }
  return node;
}

function el(tag, attributes = {}, ...children) {
  return populate(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return populate(node, attributes, children);
}

function setChildren(node, ...children) {
  node.replaceChildren();
  return populate(node, {}, children);
}

/** A <details> whose content is built when it is first opened. */
function lazyDetails(attributes, summary, content, open = false) {
  const details = el("details", attributes, summary);
  const build = () => {
    if (details.open && details.children.length === 1) details.append(content());
  };
  details.addEventListener("toggle", build);
  details.open = open;
  build();
  return details;
}

function showSection(id) {
  byId(id).hidden = false;
  document.querySelector(`nav a[href="#${id}"]`).hidden = false;
}
