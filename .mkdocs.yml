site_name: symoptax
theme:
  name: material
  font: false
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            docstring_options: {warn_missing_types: false}
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - recipes.md
  - ksgd.md
  - scale.md
  - minimize.md
  - finite-sums.md
  - api.md
  - Benchmarks: [race.md, minimize-speed.md, speed.md]
  - The papers: [paper.md, theorems.md]
  - architecture.md
