// Reads and works the frames of the browser's one page. What a policy writes arrives only as values, never as code.
window.gatherrl ??= (() => {
  const START_MS = 200000, LEAVE_MS = 20000;
  const CONTROLS = 'a[href], button, input, select, textarea, summary, [role=button], [role=link], [role=tab]';
  const BUTTONS = ['button', 'submit', 'reset', 'image'], BOXES = ['checkbox', 'radio'];
  const sleep = ms => new Promise(done => setTimeout(done, ms));
  const tidy = text => (text ?? '').replace(/\s+/g, ' ').trim();
  const ownText = node => tidy([...node.childNodes].filter(x => x.nodeType === 3).map(x => x.data).join(' '));
  const isField = node =>
    node.localName === 'textarea' || (node.localName === 'input' && ![...BUTTONS, ...BOXES].includes(node.type));
  const directions = node => [
    ...node.scrollTop > 1 ? ['up'] : [], ...node.scrollTop + node.clientHeight < node.scrollHeight - 1 ? ['down'] : [],
  ];

  function inView(node) {
    const page = node.ownerDocument.defaultView;
    return [...node.getClientRects()].some(box => {
      const [left, right] = [Math.max(box.left, 0), Math.min(box.right, page.innerWidth)];
      const [top, bottom] = [Math.max(box.top, 0), Math.min(box.bottom, page.innerHeight)];
      const hit = left < right && top < bottom && node.ownerDocument.elementFromPoint((left + right) / 2, (top + bottom) / 2);
      return hit && node.contains(hit);
    });
  }

  function labelOf(node) {
    const named = node.getAttribute('aria-label');
    if (!['input', 'select', 'textarea'].includes(node.localName)) {
      return tidy(named || (node.matches(CONTROLS) ? node.innerText : ownText(node)) || node.alt || node.title);
    }
    if (BUTTONS.includes(node.type)) return tidy(named || node.value || node.alt || node.type);
    const before = node.previousElementSibling, label = node.labels[0] ?? (before?.localName === 'label' && before);
    return tidy(named || (label && (ownText(label) || label.innerText)) || node.placeholder || node.name);
  }

  function describe(node, page) {
    const style = page.getComputedStyle(node), box = node.getBoundingClientRect(), tag = node.localName;
    const answers = each => each?.localName !== 'body' && (page.clickable.has(each) || each?.onclick);
    const clicks = node.matches(CONTROLS) || style.cursor === 'pointer' || answers(node) || answers(node.parentElement);
    const verb = isField(node) ? !node.readOnly && 'type' : tag === 'select' ? 'select' : clicks && 'click';
    const scrolls = ['auto', 'scroll'].includes(style.overflowY) && tag !== 'input' ? directions(node) : [];
    const kind = BOXES.includes(node.type) ? node.type : tag === 'a' ? 'link' : clicks ? 'button' : 'text';
    const value = isField(node) ? node.value : tag === 'select' ? [...node.selectedOptions].map(x => tidy(x.text)).join(', ') : null;
    return {
      role: isField(node) ? 'input' : tag === 'select' ? 'select' : kind, label: labelOf(node), value, scrolls,
      verbs: [...verb && !node.disabled ? [verb] : [], ...scrolls.length ? ['scroll'] : []],
      options: tag === 'select' ? [...node.options].filter(x => !x.disabled).map(x => tidy(x.text)) : [],
      checked: !!node.checked, tag: tag.toUpperCase() + (tag === 'input' ? `_${node.type}` : ''),
      box: [box.left, box.top, box.width, box.height], colours: [style.color, style.backgroundColor],
    };
  }

  function look(frame) {
    const page = frame.contentWindow, root = frame.contentDocument?.querySelector(frame.miniwob ? '#area' : 'body');
    const said = frame.miniwob && page.core.getUtterance(), elements = [];
    frame.nodes = [];
    (function visit(node) {
      for (const child of node?.children ?? []) {
        if (['script', 'style', 'template'].includes(child.localName)) continue;
        const isControl = child.matches(CONTROLS), names = child.localName === 'label' && (child.control ?? child.nextElementSibling);
        if (!(names?.matches?.('input, select, textarea') && inView(names)) && inView(child)) {
          const element = describe(child, page);
          if (isControl || element.label || element.scrolls.length || (element.verbs.length && !child.children.length)) {
            frame.nodes.push(child);
            elements.push(element);
          }
        }
        if (!isControl) visit(child);
      }
    })(root);
    const scrolls = root && !frame.miniwob ? directions(page.document.scrollingElement) : [];
    return {elements, scrolls, instruction: frame.miniwob ? said.utterance ?? said : null};
  }

  function act(frame, {verb, index, text}) {
    const page = frame.contentWindow, node = index === null ? null : frame.nodes[index];
    const fire = (...kinds) => kinds.forEach(kind => node.dispatchEvent(new page.Event(kind, {bubbles: true})));
    if (!frame.contentDocument || node?.disabled) return;
    if (verb === 'scroll') {
      const area = node ?? page.document.scrollingElement;
      area.scrollBy({top: (text === 'up' ? -0.8 : 0.8) * area.clientHeight, behavior: 'instant'});
    } else if (verb === 'click') {
      for (const opener of [node.closest('a'), node.form]) if (opener) opener.target = '_self';
      for (const kind of ['mousedown', 'mouseup', 'click']) {
        node.dispatchEvent(new page.MouseEvent(kind, {bubbles: true, cancelable: true, view: page}));
      }
    } else if (verb === 'type' && isField(node) && !node.readOnly) {
      // Through the prototype, since frameworks watch the element's own setter to tell typing from their own writes.
      Object.getOwnPropertyDescriptor(Object.getPrototypeOf(node), 'value').set.call(node, text);
      fire('keydown', 'input', 'keyup', 'change');
    } else if (verb === 'select' && node.localName === 'select') {
      const option = [...node.options].find(x => tidy(x.text) === text && !x.disabled);
      if (option) option.selected = !(node.multiple && option.selected);
      if (option) fire('input', 'change');
    }
  }

  // JavaScript takes all of these for true, whatever they say.
  function misleading(verdict) {
    if (typeof verdict === 'function' || verdict?.then) return 'a function or a promise, not a value';
    const remedy = 'make it give true, false or a number from -1 to 1';
    if (typeof verdict === 'number') return Math.abs(verdict) > 1 + 1e-9 && `${verdict}: ${remedy}`;
    const saysLess = typeof verdict === 'string' ? /^(false|null|undefined|-?0?\.\d+|-?0|-1)$/i.test(verdict.trim())
      : Array.isArray(verdict) ? verdict.some(x => ['boolean', 'number'].includes(typeof x))
      : verdict && !verdict.nodeType && ['reward', 'score', 'success', 'done', 'passed', 'ok'].some(key => Object.hasOwn(verdict, key));
    return saysLess && `${JSON.stringify(verdict).slice(0, 60)}: ${remedy}`;
  }

  function judge(frame, answer) {
    const page = frame.contentWindow;
    if (frame.miniwob) return {ended: page.WOB_DONE_GLOBAL, score: page.WOB_DONE_GLOBAL ? page.WOB_RAW_REWARD_GLOBAL : 0};
    try {
      const verdict = page.Function('answer', `return (${frame.check}\n)`)(answer), fault = misleading(verdict);
      if (fault) return {ended: false, score: 0, fault: `it gives ${fault}`};
      const isEmpty = verdict?.length === 0 && !verdict.nodeType;
      // Rounded, since ten tenths add up to less than 1.
      const score = typeof verdict === 'number' ? +verdict.toFixed(9) || 0 : +(!!verdict && !isEmpty);
      return {ended: score === 1, score};
    } catch (error) {  // as on a page that lacks what it asks for
      return {ended: false, score: 0, error: String(error)};
    }
  }

  const loaded = (frame, ms) => new Promise(done => {
    const timer = setTimeout(done, ms, false);
    frame.onload = () => { frame.episode.leaving = false; clearTimeout(timer); done(true); };
  });

  async function load(set, row, {url, seed, check}) {
    set.frames[row]?.remove();
    const frame = set.frames[row] = Object.assign(document.createElement('iframe'), {src: url, check, miniwob: !check});
    frame.episode = {local: new Map(), session: new Map(), seed, leaving: false};
    frame.sandbox = 'allow-scripts allow-same-origin allow-forms';
    frame.style = `position: absolute; left: -9999px; top: 0; border: 0; background: white; ${set.size}`;
    if (frame.miniwob) frame.scrolling = 'no';
    const ready = loaded(frame, START_MS);
    document.body.prepend(frame);
    if (!await ready) throw Error(`${url} did not load in ${START_MS / 1000} s`);
  }

  function beginMiniwob(page, seed) {
    // Marks of clicks and a scoreboard are for people.
    page.core.prepareCanvas = page.core.canvasClear = page.core.updateDisplay = page.console.log = () => false;
    page.core.hideDisplay();
    page.core.endEpisode(0);
    page.document.activeElement.blur();
    if (page.jQuery) page.jQuery.fx.off = true;
    page.core.EPISODE_MAX_TIME = 2e9;  // 23 days: steps are counted instead
    page.Math.seedrandom(String(seed));
    page.core.startEpisodeReal();
  }

  async function begin(set, row, start) {
    if (!set.frames[row]?.miniwob) await load(set, row, start);
    if (set.frames[row].miniwob) beginMiniwob(set.frames[row].contentWindow, start.seed);
  }

  async function play(set, orders, settleMs) {
    await Promise.all(orders.map(({row, start, action}) => start ? begin(set, row, start) : action && act(set.frames[row], action)));
    await sleep(settleMs);
    const leaving = orders.map(({row}) => set.frames[row]).filter(frame => frame.episode.leaving);
    await Promise.all(leaving.map(frame => loaded(frame, LEAVE_MS)));  // a download never loads
    if (leaving.length) await sleep(settleMs);
    for (const frame of leaving) frame.episode.leaving = false;
    return JSON.stringify(orders.map(({row, answer}) => ({...judge(set.frames[row], answer ?? null), ...look(set.frames[row])})));
  }

  // MiniWoB++'s own view of its page: the elements that have no other inside them.
  function leaves(page) {
    const elements = [], said = page.core.getUtterance();
    (function visit(node, parent) {
      if (!node || node.ref < 0) return;
      if (node.children.some(child => child.ref > 0)) return node.children.forEach(child => visit(child, node));
      const textOf = from => from.children.filter(child => child.ref < 0).map(child => child.text).join(' ');
      const label = node.tag.startsWith('INPUT') && parent.tag === 'LABEL' ? textOf(parent) : '';
      const value = typeof node.value === 'string' ? node.value : '';
      elements.push({
        ref: node.ref, tag: node.tag, text: node.text || textOf(node) || label || value,
        box: [node.left, node.top, node.width, node.height], colours: [node.fgColor, node.bgColor],
        filled_focused_clicked: [!!node.value, !!node.focused, !!node.tampered],
      });
    })(page.core.getDOMInfo());
    return {instruction: said.utterance ?? said, elements};
  }

  // It waits for nothing, and an episode that ends is followed by the next in the same message.
  async function click(set, orders, url) {
    if (!set.frames.length) await Promise.all(orders.map((_, row) => load(set, row, {url, seed: 0})));
    return JSON.stringify(orders.map(({ref, last, seed}, row) => {
      const page = set.frames[row].contentWindow, next = () => (beginMiniwob(page, seed), leaves(page));
      if (ref === null) return {next: next()};
      page.core.elementClick(ref);
      const outcome = {...judge(set.frames[row]), final: leaves(page)};
      return outcome.ended || last ? {...outcome, next: next()} : outcome;
    }));
  }

  function syntaxErrors(checks) {
    return checks.map(check => {
      try { return Function('answer', `return (${check}\n)`) && null; } catch (error) { return error.message; }
    });
  }

  return {play, click, syntaxErrors, sets: {}};
})();
