site_name: moe-plugin
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
use_directory_urls: false
exclude_docs: |
  generate_reference.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - tables
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
extra_css: [manual.css]
nav:
  - Start: index.md
  - Concepts: concepts.md
  - Results: results.md
  - Support: support.md
  - Guides:
      - Megatron: megatron.md
      - Lightning: lightning.md
      - transformers: transformers.md
      - Recipes: recipes.md
      - Data: data.md
      - Converting models: convert.md
      - Watching the routing: report.md
      - Extending: extending.md
  - Details:
      - The layer: layer.md
      - Balancing: balancing.md
      - Capacity and dispatch: dispatch.md
      - Kernels: kernels.md
      - Megatron in detail: megatron-reference.md
      - Routing metrics: diagnostics.md
      - When something fails: failures.md
      - Planning memory: plan.md
      - Tuning and benchmarks: benchmarks.md
      - Stored formats: formats.md
      - Architecture: architecture.md
  - Reference:
      - Python API: reference/api.md
      - The command: reference/commands.md
      - Recipe keys: reference/recipe-keys.md
      - Launcher keys: reference/launcher-keys.md
      - Metrics: reference/metrics.md
      - Files and printed figures: reference/outputs.md
