site_name: GatherRL
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false  # it would load from another host
extra_css: [site.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Contents: README.md
  - Start:
      - installing.md
      - tutorial.md
      - notebook.md
      - from-cleanrl.md
      - from-stable-baselines3.md
      - troubleshooting.md
      - ask.md
  - Experiments: [defaults.md, demonstrations.md, runs.md, sweeps.md, study.md, gpu.md, devices.md]
  - Editing: [editing.md, safe-edits.md, execution.md, parts.md, buffers.md]
  - Environments:
      - your-simulator.md
      - environments.md
      - outside-simulators.md
      - pixels.md
      - many-agents.md
      - opponents.md
      - robots.md
      - science.md
      - slow-environments.md
      - web.md
      - language.md
  - Algorithms:
      - scripts.md
      - algorithms/ppo.md
      - algorithms/ppo-rnn.md
      - algorithms/ppo-population.md
      - algorithms/ppo-pixels.md
      - algorithms/exploration.md
      - algorithms/ppg.md
      - algorithms/daac.md
      - algorithms/dqn.md
      - algorithms/pqn.md
      - algorithms/sac.md
      - algorithms/td3.md
      - algorithms/mbpo.md
      - algorithms/drqv2.md
      - algorithms/distillation.md
      - algorithms/iql.md
      - algorithms/impala.md
      - algorithms/gigpo.md
      - algorithms/grpo-lm.md
      - algorithms/maddpg.md
      - algorithms/maddpg-swarm.md
      - algorithms/mappo.md
      - algorithms/qmix.md
      - algorithms/selfplay.md
  - About: [topics.md, reference.md, results.md, speed.md, changelog.md, extending.md]
