// Starts and judges MiniWoB++'s episodes, in this page or in frames of it.
(() => {
  const own = window.gatherrl, frames = [];
  own.miniwob = page => {
    if (!page.core) return {};
    const said = page.core.getUtterance(), ended = page.WOB_DONE_GLOBAL;
    return {instruction: said.utterance ?? said, ended, score: ended ? page.WOB_RAW_REWARD_GLOBAL : 0};
  };

  own.beginMiniwob = (seed, page = window) => {
    // Marks of clicks and a scoreboard are for people.
    page.core.prepareCanvas = page.core.canvasClear = page.core.updateDisplay = page.console.log = () => false;
    page.core.hideDisplay();
    page.core.endEpisode(0);
    page.document.activeElement.blur();
    if (page === window) document.documentElement.style.overflow = 'hidden';
    if (page.jQuery) page.jQuery.fx.off = true;
    page.core.EPISODE_MAX_TIME = 2e9;  // 23 days: steps are counted instead
    page.Math.seedrandom(String(seed));
    page.core.startEpisodeReal();
  };

  // MiniWoB++'s own view of its page: the elements that have no other inside them.
  function leaves(page) {
    const elements = [];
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
    return {instruction: own.miniwob(page).instruction, elements};
  }

  // Only the first is in view, for a screenshot.
  const load = (src, row) => new Promise(onload => {
    frames[row] = Object.assign(document.createElement('iframe'), {src, onload, scrolling: 'no'});
    frames[row].style = `position: fixed; left: ${row && -9999}px; top: 0; border: 0; background: white; width: 100vw; height: 100vh`;
    document.body.append(frames[row]);
  });

  // MiniWoB++'s own click needs no mouse, so one message steps every copy and follows an episode with the next.
  own.clickAll = async (orders, url) => {
    if (!frames.length) await Promise.all(orders.map((_, row) => load(url, row)));
    return JSON.stringify(orders.map(({ref, last, seed}, row) => {
      const page = frames[row].contentWindow, next = () => (own.beginMiniwob(seed, page), leaves(page));
      if (ref === null) return {next: next()};
      page.core.elementClick(ref);
      const outcome = {...own.miniwob(page), final: leaves(page)};
      return outcome.ended || last ? {...outcome, next: next()} : outcome;
    }));
  };
})();
