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
  - Start: [installing.md, tutorial.md, sweeps.md, notebook.md, from-cleanrl.md, from-stable-baselines3.md]
  - Runs: [defaults.md, runs.md, policies.md, demonstrations.md, gpu.md]
  - Editing: [editing.md, parts.md, buffers.md]
  - Environments: [your-simulator.md, outside-simulators.md, environments.md, pixels.md]
  - Fields: [many-agents.md, opponents.md, robots.md, science.md, slow-environments.md, language.md, web.md]
  - Algorithms:
      - algorithms/ppo.md
      - algorithms/off-policy.md
      - algorithms/maddpg.md
      - algorithms/teams.md
      - algorithms/gigpo.md
  - About: [troubleshooting.md, topics.md, reference.md, results.md, speed.md, changelog.md, extending.md]
