site_name: bridge
site_description: Ensembles of differential equations from plain Python
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site opens from a folder, with no server
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, bridge, examples]

theme:
  name: readthedocs
  highlightjs: false  # Pygments colours the code, so the site loads nothing from elsewhere
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            extensions: ["docs/hooks.py:ForUsers"]
            filters: ["!^_", "^__call__$", "!^(arrays|method)$"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

not_in_nav: source/
nav:
  - Home: index.md
  - Start:
      - tutorial.md
      - scipy.md
      - diffeqpy.md
      - gallery.md
  - Models:
      - solving.md
      - tracing.md
      - inputs.md
      - methods.md
      - events.md
      - delays.md
      - jumps.md
  - Many solves:
      - ensembles.md
      - large-studies.md
      - gpu.md
      - storing.md
  - Fitting:
      - gradients.md
      - torch.md
      - jax.md
  - Look-up:
      - reference.md
      - julia.md
      - performance.md
      - changelog.md
  - The project:
      - contributing.md
      - internals.md
