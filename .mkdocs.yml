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
  - Choosing: index.md
  - From AdamW or Muon: switching.md
  - Recipes: recipes.md
  - KSGD: ksgd.md
  - Large models: scale.md
  - SPRING: spring.md
  - minimize: minimize.md
  - Variance reduction: finite-sums.md
  - API: api.md
  - Benchmarks: [race.md, spring-speed.md, minimize-speed.md, speed.md, benchmarks.md]
  - The papers: [paper.md, theorems.md]
  - Architecture: architecture.md
