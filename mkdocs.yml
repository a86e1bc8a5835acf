site_name: tokenloss
strict: true
use_directory_urls: false # so that site/index.html opens without a server
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [README.md, CONTRIBUTING.md, src]

nav:
  - Home: index.md
  - Guides:
      - fine-tuning.md
      - frameworks.md
      - lazy-logits.md
      - scoring.md
      - reinforcement-learning.md
      - distillation.md
      - other-models.md
      - accumulation.md
      - many-gpus.md
      - sampled-gradients.md
      - int8.md
  - losses.md
  - reference.md
  - migration.md
  - limits.md
  - Benchmarks: benchmarks.md
  - design.md
  - CONTRIBUTING.md
  - CHANGELOG.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/hooks.py:Docstrings]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
