site_name: dist
site_description: The same answer on one process or a thousand

theme:
  name: material
  font: false

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [packages/*/src]
          options:
            show_root_heading: true
            show_source: false
            show_overloads: false

markdown_extensions:
  - tables
  - pymdownx.superfences

validation:
  omitted_files: warn
  anchors: warn

nav:
  - Start: index.md
  - install.md
  - tutorial.md
  - Recipes:
      - recipes/metrics.md
      - recipes/evaluation.md
      - recipes/accumulation.md
      - recipes/checkpoints.md
      - recipes/model-parallel.md
      - recipes/hydra.md
  - Packages:
      - world.md
      - rankzero.md
      - collectives.md
      - autograd.md
      - launch.md
      - compare.md
  - Guides:
      - meshes.md
      - losses.md
      - checker.md
      - trainers.md
      - cluster.md
      - hangs.md
  - errors.md
  - limits.md
  - performance.md
  - compatibility.md
  - glossary.md
  - moving-over.md
  - API reference:
      - reference/world.md
      - reference/rankzero.md
      - reference/collectives.md
      - reference/autograd.md
      - reference/launch.md
      - reference/compare.md
  - architecture.md
  - contributing.md
  - releasing.md
