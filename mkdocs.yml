site_name: optax_fractional
strict: true
theme:
  name: material
  font: false
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            separate_signature: true
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - choosing.md
  - recipes.md
  - fine_tuning.md
  - layouts.md
  - orders.md
  - variants.md
  - method.md
  - proof.md
  - calculus.md
  - workloads.md
  - benchmarks.md
  - ablations.md
  - cost.md
  - applications.md
  - api.md
