site_name: fastbp
strict: true
# The site opens from a folder, with no server and no network.
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks: [scripts/mkdocs_hooks.py]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels]
          options:
            docstring_style: null
            extensions: [scripts/mkdocs_docstrings.py]
            # A page names the members to show, since many are for the package's own use.
            filters: ["!.*"]
            members_order: source
            merge_init_into_class: true
            preload_modules: [fastbp_kernels]
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - Learn:
      - Tutorial: tutorial.md
      - recipes.md
      - examples/index.md
      - troubleshooting.md
  - Guide:
      - api.md
      - training.md
      - blocks.md
      - extending.md
      - derivatives.md
      - lookups.md
      - ensembles.md
      - tables.md
      - scikit-learn.md
      - pytorch.md
      - deployment.md
      - files.md
      - scale.md
      - gpu.md
  - Reference:
      - reference/network.md
      - reference/ensemble.md
      - reference/results.md
      - reference/blocks.md
      - reference/formulas.md
      - reference/training.md
      - reference/schedules.md
      - reference/backends.md
      - reference/sklearn.md
      - reference/tabular.md
      - reference/torch.md
      - reference/export.md
  - Background:
      - mathematics.md
      - performance.md
      - promises.md
      - architecture.md
      - changelog.md
not_in_nav: |
  /examples/*.md
  /licence.md
