// Makes the page match a fresh copy by changing only what differs. Elements stay the same
// objects, so what the reader typed, chose, opened, scrolled or focused stays too.

export function patch(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
  } else if (!node.hasAttribute("data-keep")) {
    const restore = rememberChoice(node);
    patchAttributes(node, fresh);
    patchChildren(node, fresh);
    restore();
  }
}

export function patchChildren(parent, fresh) {
  const spare = new Map();
  for (const child of [...parent.childNodes].reverse()) {
    const key = keyOf(child);
    if (!spare.has(key)) spare.set(key, []);
    spare.get(key).push(child);
  }
  const pairs = [...fresh.childNodes].map((child) => [spare.get(keyOf(child))?.pop(), child]);
  for (const unmatched of spare.values()) unmatched.forEach((child) => child.remove());
  let next = parent.firstChild;
  for (const [old, child] of pairs) {
    // Moving an element drops its focus and scroll, so text that is in the way moves instead.
    while (old?.tagName && next !== old && !next.tagName) {
      const text = next;
      next = next.nextSibling;
      text.remove();
    }
    if (old === next) next = next.nextSibling;
    else parent.insertBefore(old ?? child, next);
    if (old) patch(old, child);
  }
}

// Siblings with equal keys are matched in order.
function keyOf(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
  const named = ["data-key", "id", "name"].map((name) => node.getAttribute(name)).find(Boolean);
  const implied = node.matches("option") ? node.value : node.getAttribute("action");
  return `${node.nodeName} ${named ?? implied ?? node.classList[0] ?? ""}`;
}

function patchAttributes(node, fresh) {
  const isOurs = (name) => ["open", "aria-invalid", "aria-disabled"].includes(name);
  for (const { name } of [...node.attributes]) {
    if (!fresh.hasAttribute(name) && !isOurs(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value && !isOurs(name)) node.setAttribute(name, value);
  }
}

// A field that the reader has edited keeps its value. Any other follows the server's.
function rememberChoice(field) {
  if (field.matches("select")) {
    const { value } = field;
    const initial = [...field.options].find((option) => option.defaultSelected) ?? field.options[0];
    const isEdited = value !== initial?.value;
    return () => {
      if (isEdited && field.value !== value) field.value = value;
    };
  }
  if (field.matches("textarea, input:not([type=hidden], [type=checkbox], [type=radio])")) {
    const isEdited = field.value !== field.defaultValue || field.validity.badInput;
    const { value } = field;
    return () => {
      const wanted = isEdited ? value : field.defaultValue;
      if (field.value !== wanted) field.value = wanted;
    };
  }
  return () => {};
}
