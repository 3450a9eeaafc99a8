// Runs first in every document: it keeps an episode in one tab, and knows what the page has yet to finish.
(() => {
  const LONGEST_TIMER_MS = 500, LONGEST_CHAIN = 3, LONGEST_MOTION_MS = 1000;
  const own = Object.defineProperty(window, 'gatherrl', {value: {clickable: new WeakSet()}}).gatherrl;
  const listen = EventTarget.prototype.addEventListener, {setTimeout: later, clearTimeout: cancel} = window;
  const now = performance.now.bind(performance);
  for (const name of ['RTCPeerConnection', 'webkitRTCPeerConnection', 'WebTransport']) delete window[name];
  Object.assign(window, {alert() {}, confirm: () => true, prompt: () => null});
  window.open = url => (url && location.assign(url), null);

  for (const kind of ['click', 'submit']) listen.call(window, kind, event => {
    const opener = event.composedPath().find(node => node.matches?.(kind === 'click' ? 'a' : 'form'));
    const target = opener?.getAttribute('target') ?? document.querySelector('base')?.target;
    if (opener && target && !['_top', '_parent'].includes(target) && !window[target]?.window) opener.setAttribute('target', '_self');
  }, true);

  EventTarget.prototype.addEventListener = function (kind, ...rest) {
    if (/^(click|dblclick|(mouse|pointer)(down|up))$/.test(kind) && this instanceof Element) own.clickable.add(this);
    return listen.call(this ?? window, kind, ...rest);
  };

  // A timer that keeps setting itself is a clock, and not the rest of an action.
  const timers = new Set();
  let depth = 0;
  window.setTimeout = (callback, ms, ...rest) => {
    if (typeof callback !== 'function') return later(callback, ms, ...rest);
    const chain = depth + 1, id = later(() => {
      timers.delete(id);
      depth = chain;
      try { callback.apply(window, rest); } finally { depth = 0; }
    }, ms);
    if (chain <= LONGEST_CHAIN && !(ms > LONGEST_TIMER_MS)) timers.add(id);
    return id;
  };
  window.clearTimeout = window.clearInterval = id => (timers.delete(id), cancel(id));

  const {requestAnimationFrame: nextFrame, cancelAnimationFrame, stop} = window;
  let wantsFrame = false;
  window.requestAnimationFrame = callback => (wantsFrame = true, nextFrame(callback));
  const moves = () => document.getAnimations().some(
    each => each.playState === 'running' && each.effect?.getComputedTiming().endTime <= LONGEST_MOTION_MS);

  // Until the page has stopped changing, has no short timer left and nothing in motion.
  own.settle = async quietMs => {
    const began = now(), sleep = ms => new Promise(done => later(done, ms));
    let changed = false;
    const watcher = new MutationObserver(() => { changed = true; });
    watcher.observe(document, {subtree: true, childList: true, attributes: true, characterData: true});
    await sleep(quietMs);
    while (now() - began < quietMs + (timers.size ? LONGEST_CHAIN * LONGEST_TIMER_MS : LONGEST_MOTION_MS)) {
      if (!(changed || timers.size || wantsFrame || moves())) break;
      const drawing = wantsFrame;
      changed = wantsFrame = false;
      await (drawing ? Promise.race([new Promise(nextFrame), sleep(100)]) : sleep(20));
      if (drawing && !changed && now() - began > 50) wantsFrame = false;  // a canvas may be drawn for ever
    }
    watcher.disconnect();
  };

  // At the end of an episode. The page gets no further turn in which to store something for the next.
  let isOver = false;
  for (const kind of ['beforeunload', 'pagehide', 'visibilitychange', 'unload', 'freeze', 'blur']) {
    listen.call(window, kind, event => { if (isOver) event.stopImmediatePropagation(); }, true);
  }
  own.leave = () => {
    isOver = true;
    for (const frame of document.querySelectorAll('iframe')) frame.remove();
    for (let id = later(() => {}); id > 0; id--) cancel(id);
    for (let id = nextFrame(() => {}); id > 0; id--) cancelAnimationFrame(id);
    stop();
    sessionStorage.clear();
    localStorage.clear();
    window.name = '';
  };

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

  // The answer is an argument of the check, and never part of its source.
  const compile = check => Function('answer', `return (${check}\n)`);
  own.syntaxErrors = checks => checks.map(check => {
    try { return compile(check) && null; } catch (error) { return error.message; }
  });
  own.judge = (check, answer) => {
    try {
      const verdict = compile(check)(answer), fault = misleading(verdict);
      if (fault) return {ended: false, score: 0, fault: `it gives ${fault}`};
      const isEmpty = verdict?.length === 0 && !verdict.nodeType;
      // Rounded, since ten tenths add up to less than 1.
      const score = typeof verdict === 'number' ? +verdict.toFixed(9) || 0 : +(!!verdict && !isEmpty);
      return {ended: score === 1, score};
    } catch (error) {  // as on a page that lacks what it asks for
      return {ended: false, score: 0, error: String(error)};
    }
  };
})();
