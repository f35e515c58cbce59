site_name: pacx
site_dir: build/site
strict: true
use_directory_urls: false # so that the built site opens from a folder
exclude_docs: scripts/
hooks: [docs/scripts/hooks.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            force_inspection: true # pacx.adapters is not inside pacx's folder
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }

nav:
  - index.md
  - tutorial.md
  - Using pacx:
      - images.md
      - command-line.md
      - api.md
      - pytorch.md
      - recipes.md
      - moving-from-pacnet.md
      - jax-and-dask.md
      - backends.md
  - Look-up:
      - operators.md
      - reference.md
      - performance.md
  - Changing pacx:
      - contributing.md
      - architecture.md
      - extending.md
      - cpu.md
      - cuda.md
      - cuda-conv.md
      - cuda-pool.md
      - cuda-cost.md
