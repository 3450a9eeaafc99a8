// Lists what is in view of one frame, and says where to point at it. The input itself comes from the browser.
(() => {
  const own = window.gatherrl;
  const CONTROLS = 'a[href], button, input, select, textarea, summary, [role=button], [role=link], [role=tab]';
  const BUTTONS = ['button', 'submit', 'reset', 'image'], BOXES = ['checkbox', 'radio'];
  const PICKERS = ['date', 'time', 'datetime-local', 'month', 'week', 'color', 'range'];
  const WIDGETS = /^(checkbox|radio|switch|option|menuitem.*|treeitem|combobox)$/;
  const tidy = text => (text ?? '').replace(/\s+/g, ' ').trim();
  const inside = node => node.shadowRoot?.childNodes ?? (node.assignedNodes?.().length ? node.assignedNodes() : node.childNodes);
  const flat = node => [...inside(node)].flatMap(child => child.localName === 'slot' ? flat(child) : [child]);
  const ownText = node => tidy(flat(node).filter(x => x.nodeType === 3).map(x => x.data).join(' '));
  const isField = node => node.isContentEditable ||
    node.localName === 'textarea' || (node.localName === 'input' && ![...BUTTONS, ...BOXES].includes(node.type));
  const widget = node => node.hasAttribute('role') && !node.matches(CONTROLS) && WIDGETS.exec(node.computedRole)?.[0];
  const isControl = node => node.matches(CONTROLS) || node.isContentEditable || (widget(node) && !node.querySelector(CONTROLS));
  const directions = node => [
    ...node.scrollTop > 1 ? ['up'] : [], ...node.scrollTop + node.clientHeight < node.scrollHeight - 1 ? ['down'] : [],
  ];
  let nodes = [], view, announced;

  const holds = (node, hit) => hit && (hit === node || holds(node, hit.assignedSlot ?? hit.parentNode ?? hit.host));

  // Where a click reaches it, if it is in view and not covered.
  function pointOf(node, across = 0.5, down = 0.5) {
    for (const box of node.getClientRects()) {
      const [left, right] = [Math.max(box.left, view[0]), Math.min(box.right, view[2], innerWidth)];
      const [top, bottom] = [Math.max(box.top, view[1]), Math.min(box.bottom, view[3], innerHeight)];
      const point = [left + across * (right - left), top + down * (bottom - top)];
      if (!(left < right && top < bottom)) continue;
      const hit = node.getRootNode().elementFromPoint(...point), slots = hit?.shadowRoot && node.querySelector('slot');
      if (holds(node, hit) || (slots && hit === node.getRootNode().host)) return point;
    }
  }

  // The middle of a row may be another element's, such as its button for deleting.
  function ownPoint(node) {
    const shares = [0.5, 0.1, 0.9, 0.02, 0.98];
    const points = shares.flatMap(down => shares.map(across => () => pointOf(node, across, down)));
    const isOwn = point => point && node.getRootNode().elementFromPoint(...point) === node;
    return (isControl(node) ? points[0] : points.find(point => isOwn(point())) ?? points[0])();
  }

  function markupLabel(node) {
    const named = node.getAttribute('aria-label');
    if (!['input', 'select', 'textarea'].includes(node.localName)) {
      const text = node.isContentEditable ? '' : isControl(node) ? node.innerText : ownText(node);
      return tidy(named || text || node.alt || node.title);
    }
    if (BUTTONS.includes(node.type)) return tidy(named || node.value || node.alt || node.type);
    const before = node.previousElementSibling, label = node.labels?.[0] ?? (before?.localName === 'label' && before);
    return tidy(named || (label && (ownText(label) || label.innerText)) || node.placeholder || node.name);
  }

  function labelOf(node, treeFirst) {
    const inTree = () => isControl(node) ? tidy(node.computedName) : '';
    return treeFirst ? inTree() || markupLabel(node) : markupLabel(node) || inTree();
  }

  function describe(node, treeFirst) {
    const style = getComputedStyle(node), box = node.getBoundingClientRect(), tag = node.localName, role = widget(node);
    const answers = each => each && each.localName !== 'body' &&
      (own.clickable.has(each) || each.onclick || each.ondblclick || each.onpointerdown);
    const clicks = isControl(node) || style.cursor === 'pointer' || answers(node) || answers(node.parentElement);
    const verb = isField(node) ? !node.readOnly && 'type' : tag === 'select' ? 'select' : clicks && 'click';
    const scrolls = ['auto', 'scroll'].includes(style.overflowY) && tag !== 'input' ? directions(node) : [];
    const kind = BOXES.includes(node.type) ? node.type : role || (tag === 'a' ? 'link' : clicks ? 'button' : 'text');
    const value = isField(node) ? node.value ?? node.innerText.trim()
      : tag === 'select' ? [...node.selectedOptions].map(x => tidy(x.text)).join(', ') : null;
    return {
      role: isField(node) ? 'input' : tag === 'select' ? 'select' : kind, label: labelOf(node, treeFirst), value, scrolls,
      verbs: [...verb && !node.disabled ? [verb] : [], ...scrolls.length ? ['scroll'] : []],
      options: tag === 'select' ? [...node.options].filter(x => !x.disabled).map(x => tidy(x.text)) : [],
      checked: !!node.checked || (!!role && [node.ariaChecked, node.ariaSelected].includes('true')),
      tag: tag.toUpperCase() + (tag === 'input' ? `_${node.type}` : ''),
      box: [box.left, box.top, box.width, box.height], colours: [style.color, style.backgroundColor],
    };
  }

  // An inner frame is listed by the box of its content, for the caller to look into.
  own.look = (selector, treeFirst, bounds) => {
    const root = location.protocol !== 'chrome-error:' && document.querySelector(selector), elements = [];
    [nodes, view] = [[], bounds];
    const add = (node, element) => elements.push({...element, node: nodes.push(node) - 1});
    (function visit(parent) {
      for (const node of parent ? flat(parent) : []) {
        if (node.nodeType !== 1 || ['script', 'style', 'template'].includes(node.localName)) continue;
        const names = node.localName === 'label' && (node.control ?? node.nextElementSibling);
        if (!(names?.matches?.('input, select, textarea') && pointOf(names)) && pointOf(node)) {
          const element = describe(node, treeFirst), [left, top] = element.box, isLeaf = !flat(node).some(x => x.nodeType === 1);
          if (node.localName === 'iframe') {
            const {paddingLeft, paddingTop} = getComputedStyle(node);
            add(node, {corner: [left + node.clientLeft + parseFloat(paddingLeft), top + node.clientTop + parseFloat(paddingTop)]});
          } else if (isControl(node) || element.label || element.scrolls.length || (element.verbs.length && isLeaf)) {
            add(node, element);
          }
        }
        if (!isControl(node)) visit(node);
      }
    })(root);
    if (root?.isContentEditable && !elements.length) add(root, describe(root, treeFirst));
    return {elements, scrolls: root && selector === 'body' ? directions(document.scrollingElement) : []};
  };

  const fire = (node, ...kinds) => kinds.forEach(kind => node.dispatchEvent(new Event(kind, {bubbles: true, composed: true})));
  // The end of typing counts as a change, so that leaving the field is no second one.
  addEventListener('change', event => {
    if (event.isTrusted && announced?.node === event.target && announced.value === event.target.value) event.stopImmediatePropagation();
  }, true);

  own.node = index => nodes[index];
  // An icon drawn by a style may turn into another image under the mouse, and has no size until that has loaded.
  own.aim = index => {
    const node = nodes[index], point = node?.localName === 'select' ? node.focus() : node && ownPoint(node);
    return [point, !!point && getComputedStyle(node).content.startsWith('url(')];
  };
  own.scroll = (index, direction) => {
    const area = nodes[index] ?? document.scrollingElement;
    area.scrollBy({top: (direction === 'up' ? -0.8 : 0.8) * area.clientHeight, behavior: 'instant'});
  };
  // The browser draws lists of options and pickers of dates outside the page, where no input reaches them.
  own.select = (index, text) => {
    const node = nodes[index], option = [...node.options].find(x => tidy(x.text) === text && !x.disabled);
    if (!option) return;
    node.focus({preventScroll: true});
    option.selected = !(node.multiple && option.selected);
    fire(node, 'input', 'change');
  };
  // Whether keys will now replace its text.
  own.focus = (index, text) => {
    const node = nodes[index];
    node.focus({preventScroll: true});
    if (PICKERS.includes(node.type)) {
      Object.getOwnPropertyDescriptor(HTMLInputElement.prototype, 'value').set.call(node, text);
      return fire(node, 'input', 'change');
    }
    node.select ? node.select() : getSelection().selectAllChildren(node);
    announced = node.select ? {node, typing: true} : null;
    return node.getRootNode().activeElement === node || node.isContentEditable;
  };
  addEventListener('change', event => { if (event.isTrusted && announced?.node === event.target) announced = null; }, true);
  own.endTyping = () => {
    if (!announced?.typing) return;
    announced = {node: announced.node, value: announced.node.value};
    fire(announced.node, 'change');
  };

  own.observe = async ({quietMs, root, treeFirst, view, check, answer}) => {
    own.endTyping();
    await own.settle(quietMs);
    return JSON.stringify({...check ? own.judge(check, answer) : {}, ...own.look(root, treeFirst, view), ...own.miniwob?.(window)});
  };
})();
