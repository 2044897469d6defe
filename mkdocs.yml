site_name: jaxopt_kernels

theme:
  name: material
  font: false
  features: [content.code.copy]

nav:
  - Home: index.md
  - start.md
  - trainer.md
  - optimizers.md
  - wrappers.md
  - sparse.md
  - catching_up.md
  - recommenders.md
  - precision.md
  - formats.md
  - layers.md
  - frameworks.md
  - recipes.md
  - backends.md
  - gpu.md
  - scaling.md
  - performance.md
  - benchmarks/results/cpu_storage.md
  - benchmarks/results/cpu_steps.md
  - benchmarks/results/cpu.md
  - api.md
  - contributing.md

exclude_docs: "*.py*"
not_in_nav: /benchmarks/results/gpu*.md
hooks: [docs/include_results.py]

# `--strict` turns these into errors.
validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - include-markdown
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            extensions: [docs/fence_examples.py]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
